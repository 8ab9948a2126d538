"""Lightning modules, model loading and taps."""
