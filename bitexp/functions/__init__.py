"""The plain functions on a model of the user's own. They know nothing of MLflow."""
