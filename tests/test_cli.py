import os
import shutil
import socket
import subprocess

import mlflow
import pytest
from support import ROOT, command, flags, runs

from bitexp.cli import main


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (
            "dropout --data nowhere",
            "nowhere; data takes a folder or one of mnist, fashion-mnist, mnist-5k",
        ),
        ("dropout --rates 0,1.5", "'1.5': a dropout rate is at least 0 and below 1"),
        ("dropout --replicate 2", "did you mean '--replicates'"),
        ("dropout --protocol paper", "'published' or 'described'"),
        ("dropout --config papr", "did you mean 'paper'"),
        ("dropout --data mnist-5k --objective robust", "did you mean 'robustness'"),
        ("dropout --device cuda:99", "choices: auto, cpu"),
        ("fiedler --data nowhere", "imagenette"),
        (
            "fiedler PHOTOS --groups tench,trout",
            "unknown class 'trout'; choices: tench (n01440764)",
        ),
        ("fiedler PHOTOS --groups tench,tench", "twice"),
        ("fiedler PHOTOS --groups tench", "needs 2 to"),
        ("fiedler PHOTOS --k 33", "has 32 bits; choose k from 1 to 32"),
        ("fiedler PHOTOS --layers 18", "choices: 1-3"),
        ("detect PHOTOS --epsilons 0.001", "below one grey level"),
        ("detect PHOTOS --attacks supplied", "needs --adversarial"),
        ("detect PHOTOS --k 5 --adversarial nowhere", "no folder"),
        ("detect PHOTOS --k 5 --images-per-class 2", "needs 10 of each"),
        ("dropout --data mnist-5k --epochs 1 --objective control_h_c", "unknown objective"),
        ("report 123", "there is no MLflow store"),
        ("frobnicate", "invalid choice"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(
    arguments, cause, small_model, photos, tmp_path, capsys
):
    extra = flags(small_model | {"data": photos}) if "PHOTOS" in arguments else []
    assert main([*arguments.replace("PHOTOS", "").split(), *extra]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not (tmp_path / "mlflow.db").exists()


def test_the_ui_refuses_a_port_in_use(client, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["ui", "--port", str(taken.getsockname()[1])]) == 2
    assert "is in use" in capsys.readouterr().err


def store_in_checkout():
    """The demo may have made one."""
    paths = [*ROOT.glob("mlflow.db*"), *ROOT.glob("mlruns"), *ROOT.glob("mlruns/**/*")]
    return {path: path.stat().st_mtime_ns for path in paths}


def test_mlflow_run_from_another_folder(client, quick, tmp_path):
    before = store_in_checkout()
    shutil.copytree(quick["data"], "my digits")
    (tmp_path / "recipe.yaml").write_text("replicates: 3\nrates: 0.3")
    settings = quick | {"data": "my digits", "config": "recipe.yaml", "learning_rate": "1e-3"}
    del settings["replicates"]
    parameters = [part for name, value in settings.items() for part in ("-P", f"{name}={value}")]
    environment = {
        name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"
    }
    launch = command(
        "mlflow",
        "run",
        ROOT,
        "--env-manager",
        "local",
        "-e",
        "dropout",
        "--experiment-name",
        "mine",
        *parameters,
    )
    result = subprocess.run(launch, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (sweep,) = runs(client, "sweep")
    assert (
        sweep.info.status == "FINISHED"
        and sweep.data.tags["mlflow.project.entryPoint"] == "dropout"
    )
    assert sweep.data.metrics["networks"] == 6 and mlflow.get_experiment_by_name("mine-networks")
    assert store_in_checkout() == before
