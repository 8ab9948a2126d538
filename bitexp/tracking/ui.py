"""Serving the MLflow UI on this machine."""

import os
import socket
import subprocess
import sys
import time

import psutil

from bitexp.errors import InputError, SweepError
from bitexp.tracking.experiments import add_list_view
from bitexp.tracking.location import Location
from bitexp.tracking.views import list_link

_HOST = "127.0.0.1"


def serve_ui(port: int, experiment_name: str | None) -> None:
    """Prints the link to the named or the latest experiment, and serves until stopped."""
    location = Location.current()
    if location.is_databricks:
        raise InputError("Databricks serves its own UI; open the experiment in your workspace")
    client = location.open()
    if experiment_name:
        experiments = [e for e in [client.get_experiment_by_name(experiment_name)] if e]
        if not experiments:
            raise InputError(f"this store has no experiment {experiment_name!r}")
    else:
        experiments = client.search_experiments()
    ids = [experiment.experiment_id for experiment in experiments]
    latest = client.search_runs(ids, "tags.`bitexp.level` = 'sweep'", max_results=1)
    shown = latest[0].info.experiment_id if latest else ids[0]
    if location.server:
        print(f"{location.server}/{list_link(shown)}")
        return
    if _is_listening(port):
        raise InputError(f"port {port} is in use; choose another with --port")
    add_list_view(client, client.get_experiment(shown))
    # Through the environment, a password in the URI stays out of the process list.
    options = {
        "MLFLOW_BACKEND_STORE_URI": client.tracking_uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PYTHONWARNINGS": "ignore",
    }
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host",
        _HOST,
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    command += ["--uvicorn-opts", "--log-level warning"]
    server = psutil.Popen(command, env=os.environ | options, stdout=subprocess.DEVNULL)
    try:
        while server.poll() is None and not _is_listening(port):
            time.sleep(0.2)
        if server.poll() is None:
            print(f"http://{_HOST}:{port}/{list_link(shown)}", flush=True)
        if server.wait():
            raise SweepError("the MLflow server stopped")
    finally:
        for process in [*server.children(recursive=True), server] if server.poll() is None else []:
            process.terminate()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0
