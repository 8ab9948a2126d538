"""Many small independent networks, trained side by side."""
