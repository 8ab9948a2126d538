"""Statistics, figures and HTML, drawn from records alone."""
