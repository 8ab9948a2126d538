"""A store that release 0.1.0 wrote opens whole. Only public interfaces are used here."""

import io
import json
import tarfile
from collections import Counter
from pathlib import Path

import mlflow
import mlflow.db
import numpy as np
import optuna
import pandas as pd
import pytest
import torch
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from safetensors.torch import load_file
from torch import nn

import bitexp
from bitexp.cli import main

ARCHIVE = Path(__file__).parent / "fixtures" / "format-1.tar.xz"
KINDS = ["dropout", "fiedler", "detect"]


@pytest.fixture
def sweeps(tmp_path):
    """Unpacks the store as the test's own, and gives each sweep's run id, study and trials."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    mlflow.db.commands.main(["upgrade", f"sqlite:///{tmp_path}/mlflow.db"], standalone_mode=False)
    # It was written in another folder, and any command of bitexp makes it follow.
    with pytest.raises(bitexp.InputError, match="cannot find the run"):
        bitexp.redraw_report("0")
    return json.loads((tmp_path / "expected" / "sweeps.json").read_text())


def all_runs():
    return mlflow.search_runs(search_all_experiments=True, output_format="list")


def download(run, name):
    return Path(mlflow.artifacts.download_artifacts(run_id=run.info.run_id, artifact_path=name))


def assert_studies_are_whole(sweeps):
    journal = JournalStorage(JournalFileBackend("mlruns/mlflow.db.optuna/studies.journal"))
    for sweep in sweeps.values():
        study = optuna.load_study(study_name=sweep["study"], storage=journal)
        assert [{"params": t.params, "value": t.value} for t in study.trials] == sweep["trials"]
        for trial in study.trials:
            logged = mlflow.get_run(trial.user_attrs["run_id"]).data.metrics
            assert logged[study.user_attrs["objective"]] == trial.value


def assert_old_scores(table):
    expected = pd.read_csv("expected/scores.csv")
    assert set(expected["flagged"]) == {False, True}
    pd.testing.assert_frame_equal(table[expected.columns], expected, atol=1e-5)


def test_every_run_has_its_record_and_every_network_its_weights(sweeps, digits):
    runs = all_runs()
    levels = Counter(run.data.tags["bitexp.level"] for run in runs)
    assert levels == {"sweep": 3, "trial": 5, "network": 6}
    for run in runs:
        content = json.loads(download(run, "record.json").read_text())
        assert content["format"] == 1
        assert content["record"]["metrics"].items() <= run.data.metrics.items()
        files = {name: load_file(download(run, f"{name}.safetensors")) for name in content["files"]}
        if run.data.tags["bitexp.level"] != "network":
            continue
        model = nn.Sequential(nn.Linear(784, 8), nn.Tanh(), nn.Linear(8, 10), nn.Tanh())
        model.load_state_dict(files["weights"])
        images = torch.from_numpy(digits[0]).flatten(1) / 255
        (top1,) = bitexp.fgsm_accuracy(model, images, digits[1], [0], loss="output")
        sides = run.data.metrics["train_top1"], run.data.metrics["test_top1"]
        assert top1 == pytest.approx(np.average(sides, weights=(4, 1)), abs=5e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_report_is_redrawn_with_the_same_numbers(sweeps, kind):
    bitexp.redraw_report(sweeps[kind]["run_id"], "again")
    assert "data:image/png" in Path("again/report.html").read_text(encoding="utf-8")
    tables = sorted(Path("expected", kind).iterdir())
    assert "results.csv" in [table.name for table in tables]
    for table in tables:
        expected, redrawn = pd.read_csv(table), pd.read_csv(Path("again", table.name))
        pd.testing.assert_frame_equal(redrawn[expected.columns], expected, obj=table.name)


def test_the_detector_gives_its_old_scores_and_flags(sweeps, capsys):
    run_id = sweeps["detect"]["run_id"]
    assert_old_scores(bitexp.score_images(run_id, "images"))

    moved = Path("shufflenet.safetensors").rename("moved.safetensors")
    assert_old_scores(bitexp.load_detector(run_id, weights=moved).score("images"))
    capsys.readouterr()
    assert main(["score", run_id, "images", "--weights", str(moved)]) == 0
    assert_old_scores(pd.read_csv(io.StringIO(capsys.readouterr().out)))


def test_a_new_sweep_joins_the_store_and_leaves_the_old_ones_whole(sweeps):
    before = {run.info.run_id: run.data.metrics for run in all_runs()}
    model = {"model": "shufflenet_v2_x0_5", "weights": "shufflenet.safetensors", "size": 32}
    table, study, run_id = bitexp.fiedler_sweep(
        **model, data="digits", groups="2,3", layers="last", k=50, quiet=True
    )
    assert table["fiedler_accuracy"].tolist() == [study.best_value]
    old_experiment = mlflow.get_run(sweeps["fiedler"]["run_id"]).info.experiment_id
    assert mlflow.get_run(run_id).info.experiment_id == old_experiment
    after = {run.info.run_id: run.data.metrics for run in all_runs()}
    assert len(after) == len(before) + 2
    assert {run_id: after[run_id] for run_id in before} == before
    assert_studies_are_whole(sweeps)
