"""From a model, arrays and options to a record. Knows nothing of MLflow or Optuna."""
