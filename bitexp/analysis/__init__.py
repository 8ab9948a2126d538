"""From bits, predictions and scores to records."""
