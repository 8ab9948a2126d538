"""Results that are moved, copied, partly deleted or out of reach, and MLflow's conventions."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import mlflow
import mlflow.cli
import numpy as np
import pytest
from support import PAPERS_DETECTOR, artifact, flags, free_port, runs

import bitexp
from bitexp.cli import main
from bitexp.experiments.dropout_jobs import TrainAndScore

pytestmark = pytest.mark.usefixtures("unrendered")


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def can_run(*arguments):
    return (
        shutil.which(arguments[0]) and not subprocess.run(arguments, capture_output=True).returncode
    )


@pytest.fixture
def detection(small_model, photos):
    settings = {"data": photos, "images_per_class": 10, "attacks": "fgsm", "epsilons": 0.3, "k": 8}
    return small_model | settings | PAPERS_DETECTOR


@pytest.fixture
def enter(monkeypatch):
    def work_in(folder):
        monkeypatch.chdir(folder)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")

    return work_in


@pytest.mark.parametrize("how", ["mv", "cp -a"])
def test_a_moved_or_copied_folder_works_and_writes_only_in_itself(
    how, tmp_path, empty_store, detection, photos, enter
):
    first, second = tmp_path / "a", tmp_path / "b, 100 \N{EURO SIGN}"
    shutil.copytree(detection["model"], first / "model")
    shutil.copy(empty_store, first)
    enter(first)
    settings, some = detection | {"model": "model"}, next(photos.iterdir())
    run_id = bitexp.detect_sweep(**settings).run_id
    before = bitexp.score_images(run_id, some)
    subprocess.run([*how.split(), first, second], check=True)
    left = files_in(first / "mlruns")
    enter(second)
    bitexp.redraw_report(run_id)
    for reference in (run_id, f"runs:/{run_id}/detector"):
        np.testing.assert_array_equal(
            bitexp.score_images(reference, some)["score"], before["score"]
        )
    new = bitexp.detect_sweep(**settings | {"k": "8,9"})
    assert len(new.study.trials) == len(runs(mlflow.MlflowClient(), "trial")) > 1
    assert (second / "mlruns" / "bitexp" / new.run_id / "artifacts" / "report.html").is_file()
    assert files_in(first / "mlruns") == left and first.exists() == (how != "mv")


def test_artifacts_that_were_put_elsewhere_stay_there(client, quick, tmp_path):
    place = (tmp_path / "project" / "mlruns" / "7").as_uri()
    (tmp_path / "mlruns" / "7").mkdir(parents=True)
    number = client.create_experiment("mine", place)
    run_id = bitexp.dropout_sweep(**quick, experiment_name="mine").run_id
    bitexp.redraw_report(run_id)
    assert client.get_experiment(number).artifact_location == place
    assert client.get_run(run_id).info.artifact_uri.startswith(place)


def test_deleted_artifacts_are_logged_again_on_their_own_runs(client, detection, photos):
    old = bitexp.detect_sweep(**detection)
    trial = old.table["run_id"][0]
    artifact(client, trial, "detector/MLmodel").unlink()
    bitexp.detect_sweep(**detection)
    assert artifact(client, trial, "detector/MLmodel").exists()
    shutil.rmtree("mlruns")
    new = bitexp.detect_sweep(**detection)
    assert new.table["run_id"][0] == trial == new.study.trials[0].user_attrs["run_id"]
    for run_id in (old.run_id, new.run_id):
        bitexp.redraw_report(run_id, "again")
        assert len(bitexp.score_images(run_id, next(photos.iterdir()))) == 40


def test_a_network_that_was_collected_is_logged_again(client, quick):
    old = bitexp.dropout_sweep(**quick)
    client.delete_run(runs(client, "network")[0].info.run_id)
    store = ["--backend-store-uri", os.environ["MLFLOW_TRACKING_URI"]]
    mlflow.cli.gc.main(store, standalone_mode=False)
    with pytest.raises(bitexp.InputError, match="gone"):
        bitexp.redraw_report(old.run_id, "again")
    for run_id in (bitexp.dropout_sweep(**quick).run_id, old.run_id):
        bitexp.redraw_report(run_id, "again")
        listed = Path("again/networks.csv").read_text()
        assert sum(run.info.run_id in listed for run in runs(client, "network")) == 4


def test_a_deleted_experiment_of_networks_is_refused_before_training(client, quick, tmp_path):
    client.delete_experiment(client.create_experiment("bitexp-networks"))
    with pytest.raises(bitexp.InputError, match="'bitexp-networks' is deleted"):
        bitexp.dropout_sweep(**quick)
    assert not list(tmp_path.rglob("*.training")) and not runs(client, "sweep")


FILLING = """
import sqlite3, sys
from bitexp.cli import main
from bitexp.experiments.dropout_jobs import TrainAndScore
train = TrainAndScore.run
def run(*arguments):
    train(*arguments)
    with open("filler", "wb", buffering=0) as file:
        while file.write(bytes(2**20)) == 2**20:
            pass
TrainAndScore.run = run
print(main(sys.argv[1:]), *sqlite3.connect("mlflow.db").execute("SELECT status FROM runs"))
"""


@pytest.mark.skipif(not can_run("unshare", "-rm", "true"), reason="cannot mount a small disk")
def test_a_store_whose_disk_fills_gets_one_line_and_a_failed_run(quick, tmp_path, empty_store):
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=6m disk "$1" && cd "$1" && cp "$2" . && shift 2 && exec "$@"'
    launch = [sys.executable, "-c", FILLING, "dropout", *flags(quick)]
    result = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "sh", disk, empty_store, *launch],
        env=os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{disk}/mlflow.db"},
        capture_output=True,
        text=True,
    )
    line, *more = result.stderr.splitlines()
    assert not more, result.stderr
    assert "the disk of the MLflow store" in line and result.stdout.strip() == "1 ('FAILED',)"


# Root may write anywhere, unless it gives that up.
AS_OWNER = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []
READING = """
import sys
from bitexp.cli import main
run_id, output, *sweep = sys.argv[1:]
print(main(["report", run_id, "--output", output]), main(["report", run_id]), main(sweep))
"""


@pytest.mark.skipif(AS_OWNER and not can_run(*AS_OWNER, "true"), reason="root can write anywhere")
def test_a_read_only_archive_gives_its_report_and_refuses_more(client, quick, tmp_path):
    settings = quick | {"rates": 0, "epochs": "", "max_epochs": 1, "control_steps": 0}
    run_id = bitexp.dropout_sweep(**settings).run_id
    (archive := tmp_path / "archive").mkdir()
    shutil.move("mlruns", archive), shutil.copy("mlflow.db", archive)
    subprocess.run(["chmod", "-R", "a-w", archive], check=True)
    before = files_in(archive)
    result = subprocess.run(
        [*AS_OWNER, sys.executable, "-c", READING, run_id, "out", "dropout", *flags(settings)],
        env=os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{archive}/mlflow.db"},
        capture_output=True,
        text=True,
    )
    assert result.stdout.endswith("0 2 2\n") and result.stderr.count("is read-only") == 2
    assert run_id[:4] in Path("out/report.html").read_text() and files_in(archive) == before


def test_the_cache_is_not_cleared_under_a_sweep(client, quick, monkeypatch, capsys, tmp_path):
    train, statuses = TrainAndScore.run, []

    def run(*arguments):
        train(*arguments)
        statuses.append(main(["cache", "--clear"]))

    monkeypatch.setattr(TrainAndScore, "run", run)
    assert len(bitexp.dropout_sweep(**quick).table) == 2 and statuses == [2]
    assert "a sweep is using the cache" in capsys.readouterr().err
    assert main(["cache", "--clear"]) == 0 and not list(tmp_path.rglob("*.network"))


def test_a_server_that_is_down_is_named_after_a_few_tries(quick, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(bitexp.InputError, match="cannot open the MLflow store"):
        bitexp.dropout_sweep(**quick)
    assert sum(waits) < 20 and "MLFLOW_HTTP_REQUEST_MAX_RETRIES" not in os.environ


def test_databricks_needs_a_path_for_a_name_and_has_its_own_ui(quick, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks://profile")
    assert main(["dropout", *flags(quick)]) == 2 and main(["ui"]) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert "/Shared/bitexp" in first and "its own UI" in second


CONVENTIONS = """
import json, sys, bitexp, mlflow
from bitexp.data.sources import mnist_5k
from sklearn.linear_model import LinearRegression
quick, detection = map(json.loads, sys.argv[1:])
mlflow.set_experiment("mine")
mlflow.autolog(log_models=False, silent=True)
with mlflow.start_run(run_name="user"):
    bitexp.dropout_sweep(**quick)
    bitexp.detect_sweep(**detection)
    images, labels = (array[::30] for array in mnist_5k()[:2])
    record = bitexp.analyse_model("digits-cnn", images, labels, measures="detection", epsilons=0.3)
    assert "svm_auroc" in record.metrics, record.notes
with mlflow.start_run(run_name="own fit"):
    LinearRegression().fit([[0], [1]], [0, 1])
"""


def test_the_active_experiment_is_used_and_autolog_sees_none_of_our_fits(client, quick, detection):
    settings = (json.dumps(each, default=str) for each in (quick | {"rates": 0}, detection))
    subprocess.run([sys.executable, "-c", CONVENTIONS, *settings], check=True)
    found = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    assert sum(run.data.tags.get("bitexp.level") == "sweep" for run in found) == 2
    others = {run.info.run_name: run.data for run in found if "bitexp.level" not in run.data.tags}
    assert set(others) == {"user", "own fit"} and others["own fit"].params
    assert not others["user"].params and not others["user"].metrics
