"""The one way from images to bits, units and outcomes, for functions and sweeps alike."""
