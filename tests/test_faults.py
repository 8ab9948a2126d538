"""Interruptions and failures, with real processes."""

import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from support import artifact, cached, command, flags, running, runs, wait_until

import bitexp
from bitexp.cli import main
from bitexp.experiments.dropout_jobs import TrainAndScore
from bitexp.pipeline.steps import Pipeline
from bitexp.store import Store
from bitexp.tracking.location import Location

# The real program, but saving its networks every few milliseconds instead of seconds.
# A job in the background would inherit an ignored Ctrl-C.
EAGER = (
    "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    "import bitexp.experiments.dropout_jobs as t; t.CHECKPOINT_SECONDS = 0.05; "
    "import bitexp.cli; raise SystemExit(bitexp.cli.main())"
)


def numbers(table):
    return table.drop(columns="run_id")


def network_runs(database):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute("SELECT count(*) FROM tags WHERE value = 'network'").fetchone()[0]


@pytest.mark.usefixtures("unrendered")
def test_a_sweep_stopped_at_several_points_resumes_to_the_same_table(client, quick, tmp_path):
    settings = quick | {"replicates": 10, "epochs": 400}
    launch = [sys.executable, "-c", EAGER, "dropout", *flags(settings)]
    for number, status, waits_for_logging in (
        (signal.SIGINT, 130, False),
        (signal.SIGTERM, 143, False),
        (signal.SIGKILL, -9, True),
    ):
        before = cached(tmp_path, "training")
        with running(launch, stderr=subprocess.PIPE) as process:
            if waits_for_logging:
                wait_until(lambda: network_runs(tmp_path / "mlflow.db") > 12)
            else:
                wait_until(lambda before=before: cached(tmp_path, "training") != before)
            process.send_signal(number)
            assert "Traceback" not in process.communicate()[1] and process.returncode == status
        assert runs(client, "sweep")[0].info.status == (
            "RUNNING" if waits_for_logging else "KILLED"
        )
    with next(tmp_path.rglob("studies.journal")).open("a") as journal:
        journal.write('{"op_code":4,"worker')
    os.truncate(min(cached(tmp_path, "network")), 100)
    table, study, _ = bitexp.dropout_sweep(**settings)
    assert [run.info.status for run in runs(client, "sweep")] == ["FINISHED", *["KILLED"] * 3]
    assert [run.info.status for level in ("trial", "network") for run in runs(client, level)] == [
        "FINISHED"
    ] * 22
    assert [trial.value for trial in study.trials] == table["robustness"].tolist()
    undisturbed = bitexp.dropout_sweep(**settings, cache="fresh", experiment_name="fresh").table
    pd.testing.assert_frame_equal(numbers(table), numbers(undisturbed))


def test_commands_at_once_make_one_store_and_log_each_run_once(quick):
    launch = command("bitexp", "dropout", *flags(quick | {"replicates": 6}))
    other = [*launch, "--objective", "h_c"]
    with running(launch) as first, running(launch) as twin, running(other) as third:
        assert (first.wait(), twin.wait(), third.wait()) == (0, 0, 0)
    client = Location.current().open()
    assert [len(runs(client, level)) for level in ("sweep", "trial", "network")] == [3, 2, 12]
    tables = (artifact(client, run.info.run_id, "results.csv") for run in runs(client, "sweep"))
    assert len({table.read_text() for table in tables}) == 1


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_that_lands_in_a_finaliser_stops_the_sweep(
    client, quick, monkeypatch, number, status
):
    class Finalised:
        def __del__(self):
            signal.raise_signal(number)

    def unending(*_):
        Finalised()
        wait_until(lambda: False, 5)

    monkeypatch.setattr(TrainAndScore, "run", unending)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        found = main(["dropout", *flags(quick)])
    except SystemExit as stop:
        found = stop.code
    finally:
        signal.signal(signal.SIGINT, previous)
    assert found == status and runs(client, "sweep")[0].info.status == "KILLED"


@pytest.mark.usefixtures("unrendered")
def test_a_failed_trial_stops_no_other_and_is_retried(
    client, small_model, photos, monkeypatch, capsys
):
    settings, read = (
        small_model | {"data": photos, "groups": "tench,goldfish", "k": 9},
        Pipeline.bits,
    )

    def unreliable(self, pictures, tap):
        if tap.position == 2:
            raise OSError("bad sector")
        return read(self, pictures, tap)

    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, "bits", unreliable)
        assert main(["fiedler", *flags(settings)]) == 1
    assert "bad sector" in capsys.readouterr().err
    assert len(runs(client, "trial")) == 2 and runs(client, "sweep")[0].info.status == "FAILED"
    study = bitexp.fiedler_sweep(**settings).study
    assert (
        sorted(t.state.name for t in study.trials) == ["COMPLETE"] * 3 + ["FAIL"]
        and len(runs(client, "trial")) == 3
    )


@pytest.mark.filterwarnings("ignore")
def test_a_diverged_network_fails_its_own_trial_alone(client, quick, capsys):
    assert main(["dropout", *flags(quick | {"rates": 0, "weight_decays": "1e300,0"})]) == 1
    printed = capsys.readouterr()
    assert "NaN" in printed.out and "weight_decay=1e+300" in printed.err
    ended = {run.data.metrics["weight_decay"]: run.info.status for run in runs(client, "trial")}
    assert ended == {0: "FINISHED", 1e300: "FAILED"}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.usefixtures("unrendered")
def test_a_disk_that_fills_up_loses_nothing(client, quick, tmp_path, monkeypatch):
    write = Path.write_bytes

    def filling(path, content):
        if len(cached(tmp_path, "training")) >= 2:
            write(path, content[:10])
            return write(Path("/dev/full"), content)
        return write(path, content)

    with monkeypatch.context() as patch, pytest.raises(bitexp.SweepError, match="is full"):
        patch.setattr(Path, "write_bytes", filling)
        bitexp.dropout_sweep(**quick)
    saved = cached(tmp_path, "training")
    assert runs(client, "sweep")[0].info.status == "FAILED" and not cached(tmp_path, "partial")
    assert (
        len(bitexp.dropout_sweep(**quick).table) == 2
        and saved.items() < cached(tmp_path, "training").items()
    )


def test_too_little_disk_is_found_before_extraction(
    client, small_model, photos, tmp_path, monkeypatch
):
    require = Store.require_space
    monkeypatch.setattr(Store, "require_space", lambda store, size: require(store, size * 10**9))
    with pytest.raises(bitexp.InputError, match="MB free"):
        bitexp.fiedler_sweep(**small_model, data=photos, k=9)
    assert not cached(tmp_path, "features")
