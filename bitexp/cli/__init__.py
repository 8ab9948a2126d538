"""The command line. It imports torch and MLflow only once the flags are known to be good."""

from bitexp.cli.program import main

__all__ = ["main"]
