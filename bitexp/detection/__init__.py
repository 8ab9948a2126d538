"""Fitting detectors of attacks and their baselines, setting thresholds, and judging them."""
