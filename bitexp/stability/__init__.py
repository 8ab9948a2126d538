"""A detector of adversarial images, from how bits fire and how they flip under small changes."""
