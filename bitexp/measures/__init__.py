"""What is measured on one model. The measures are registered in ``settings.measures``."""
