"""The one driver that runs every experiment: Optuna, executors and resume."""
