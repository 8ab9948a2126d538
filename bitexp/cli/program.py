"""The process: its environment, its signals and its exit status."""

import os
import signal
import sys
from contextlib import suppress

from bitexp.cli import commands
from bitexp.cli.parser import parse
from bitexp.errors import InputError, one_line
from bitexp.interruptions import never_swallowed, terminate
from bitexp.registry import EXPERIMENTS
from bitexp.tracking.environment import BRIEF_MLFLOW

_ENVIRONMENT_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}


@BRIEF_MLFLOW
@never_swallowed()
def main(arguments: list[str] | None = None) -> int:
    """Runs a command, and returns its exit status: 2 for bad input, and 1 for a failure."""
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        values = parse(sys.argv[1:] if arguments is None else arguments)
        if values.pop("launched", False):
            _enter_callers_folder()
        command = values.pop("command")
        if command in EXPERIMENTS:
            commands.sweep(command, values)
        else:
            getattr(commands, command)(**values)
    except KeyboardInterrupt:
        print("bitexp: interrupted; the same command continues from here", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception as error:
        if os.environ.get("BITEXP_TRACEBACK"):
            raise
        print(f"bitexp: error: {one_line(error)}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _enter_callers_folder() -> None:
    """`mlflow run` starts us in the project's folder, but the user's paths are relative to theirs.

    The launcher is the nearest ancestor that does not have the run's id in its environment.
    """
    import psutil

    with suppress(psutil.Error):
        for process in psutil.Process().parents():
            if process.environ().get("MLFLOW_RUN_ID") != os.environ.get("MLFLOW_RUN_ID"):
                os.chdir(process.cwd())
                return
    raise InputError("cannot tell from which folder `mlflow run` was called; run `bitexp` directly")
