"""How a network shares its nodes and weights among classes."""
