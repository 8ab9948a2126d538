"""Attacks on images, and accuracy under them. They are registered in ``settings.attacks``."""
