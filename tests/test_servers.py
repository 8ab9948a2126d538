"""Sweeps on real servers, started here on loopback: Dask, MLflow, PostgreSQL and the dashboard."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.request import urlopen

import mlflow
import optuna
import pandas as pd
import pytest
from distributed import Client
from own_module import Small
from support import (
    cached,
    command,
    flags,
    free_port,
    is_listening,
    kill_tree,
    running,
    runs,
    wait_until,
)

import bitexp
from bitexp.cli import main

PASSWORD = "hunter2-secret"
QUIET = {"stderr": subprocess.DEVNULL}


@pytest.mark.usefixtures("unrendered")
def test_two_dask_workers_one_killed_equal_a_local_run(
    client, quick, small_model, photos, tmp_path
):
    address, settings = (
        f"tcp://127.0.0.1:{(port := free_port())}",
        quick | {"replicates": 16, "epochs": 60},
    )
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = command("dask", "worker", address, "--nthreads", 1, "--no-nanny", *local)
    # A worker's own store does not have the driver's model.
    apart = QUIET | {"env": os.environ | {"MLFLOW_TRACKING_URI": "sqlite:///worker.db"}}
    holder = client.create_run(client.create_experiment("models")).info.run_id
    client.log_artifacts(holder, small_model["model"], "model")
    with (
        running(command("dask", "scheduler", "--port", port, *local), **QUIET),
        running(worker, **apart) as doomed,
        running(worker, **apart),
        Client(address, timeout=90, set_as_default=False) as cluster,
    ):
        cluster.wait_for_workers(2, timeout=90)
        with running(
            command("bitexp", "dropout", *flags(settings), "--scheduler", address)
        ) as driver:
            wait_until(lambda: list(map(bool, cluster.processing().values())) == [True, True])
            kill_tree(doomed)
            assert driver.wait() == 0
        images = small_model | {
            "model": f"runs:/{holder}/model",
            "data": photos,
            "attacks": "pgd",
            "epsilons": 0.3,
            "k": 20,
            "images_per_class": 12,
        }
        remote_images = bitexp.detect_sweep(**images, scheduler=address).table
        assert len(runs(client, "network")) == len(cached(tmp_path, "network")) == 32
        own = {"build": Small, "data": quick["data"], "replicates": 2, "epochs": 2, "quiet": True}
        remote_own = bitexp.training_sweep(**own, scheduler=address).table
    here = {"cache": "local", "experiment_name": "local"}
    for remote, local in (
        (bitexp.dropout_sweep(**settings).table, bitexp.dropout_sweep(**settings, **here).table),
        (remote_images, bitexp.detect_sweep(**images, **here).table),
        (remote_own, bitexp.training_sweep(**own, **here).table),
    ):
        pd.testing.assert_frame_equal(
            remote.drop(columns="run_id"), local.drop(columns="run_id"), atol=1e-3
        )


@pytest.fixture
def postgres():
    programs = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=shutil.which("initdb"))
    if not programs:
        pytest.skip("PostgreSQL is not installed")
    # PostgreSQL refuses to run as root.
    port, user = free_port(), "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)
        options = {"user": user, "cwd": folder}
        subprocess.run(
            [
                programs,
                "-D",
                "db",
                "-U",
                "me",
                "--pwfile",
                "password",
                "-A",
                "scram-sha-256",
                "--no-sync",
            ],
            check=True,
            capture_output=True,
            **options,
        )
        server = [
            Path(programs).with_name("postgres"),
            "-D",
            "db",
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
            "-k",
            "",
            "-F",
        ]
        with running(server, **QUIET, **options):
            ready = [
                Path(programs).with_name("pg_isready"),
                "-q",
                "-h",
                "127.0.0.1",
                "-p",
                str(port),
            ]
            wait_until(lambda: subprocess.run(ready).returncode == 0)
            yield f"postgresql+psycopg://me:{PASSWORD}@127.0.0.1:{port}/postgres"


@contextmanager
def mlflow_server(port, folder):
    options = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--workers",
        1,
        "--backend-store-uri",
        f"sqlite:///{folder}/mlflow.db",
    ]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with running(command("mlflow", "server", *options), env=environment, **QUIET):
        wait_until(lambda: is_listening(port))
        yield


@pytest.mark.usefixtures("unrendered")
def test_an_mlflow_server_that_goes_away_with_optuna_on_postgresql(
    client, postgres, quick, tmp_path, monkeypatch, capsys
):
    port, settings = free_port(), quick | {"replicates": 15}
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{PASSWORD}@127.0.0.1:{port}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("BITEXP_OPTUNA_STORAGE", postgres)
    with ExitStack() as server:
        server.enter_context(mlflow_server(port, tmp_path))
        with running(
            command("bitexp", "dropout", *flags(settings)), stderr=subprocess.PIPE
        ) as driver:
            wait_until(lambda: len(runs(client, "network")) > 3)
            server.close()
            complaint = driver.communicate()[1]
    assert driver.returncode == 1 and len(complaint.splitlines()) == 1
    with mlflow_server(port, tmp_path):
        assert main(["dropout", *flags(settings)]) == 0
        sweeps = runs(mlflow.MlflowClient(), "sweep")
        bitexp.redraw_report(sweeps[0].info.run_id, "again")
    assert [run.info.status for run in sweeps] == ["FINISHED", "KILLED"]
    assert len(runs(client, "network")) == len(pd.read_csv("again/networks.csv")) == 30
    study = optuna.load_study(study_name=sweeps[0].data.tags["bitexp.study"], storage=postgres)
    assert {t.user_attrs["run_id"] for t in study.trials} == {
        r.info.run_id for r in runs(client, "trial")
    }
    assert PASSWORD not in complaint + "".join(capsys.readouterr())
    assert not any(
        PASSWORD.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )


@pytest.mark.usefixtures("unrendered")
def test_the_printed_dashboard_command_serves_the_study(client, quick, capsys):
    assert main(["dropout", *flags(quick)]) == 0
    printed = next(
        line for line in capsys.readouterr().out.splitlines() if line.startswith("Optuna")
    )
    with running(
        [*shlex.split(printed)[1:3], "--host", "127.0.0.1", "--port", str(port := free_port())],
        **QUIET,
    ):
        wait_until(lambda: is_listening(port))
        assert len(json.load(urlopen(f"http://127.0.0.1:{port}/api/studies/0"))["trials"]) == 2
