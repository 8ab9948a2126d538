import shutil

import numpy as np
import optuna
import pandas as pd
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from safetensors.torch import load_file
from support import artifact, cached, runs, write_idx_set

import bitexp
from bitexp.data.digits import DigitSource
from bitexp.models.stack.network import as_module

MEASURES = ["robustness", "smearing", "h_c"]


def test_the_run_tree_the_study_and_the_report(client, quick, tmp_path):
    settings = quick | {"epochs": None, "stop_accuracy": 0.8, "control_steps": 40, "replicates": 6}
    settings |= {"learning_rate": 0.02}
    table, study, run_id = bitexp.dropout_sweep(**settings)
    sweep = client.get_run(run_id)
    assert sweep.info.status == "FINISHED" and sweep.data.params["rates"] == "0,0.1"
    assert {"digest.data", "version.torch", "claim.h_c_falls"} <= set(sweep.data.tags)
    assert "trials" not in sweep.data.params and len(sweep.data.metrics) < 30
    tests, links = (
        pd.read_csv(artifact(client, run_id, f"{n}.csv")) for n in ("tests", "correlations")
    )
    assert tests.query("metric == 'robustness' and trial == 'rate 0.1'")["p_holm"].notna().all()
    links = links.query("x == 'h_c' and y == 'robustness' and scope == 'within'").set_index(
        "control"
    )
    assert links["low"][True] < links["value"][True] < links["high"][True]
    headline = sweep.data.metrics["spearman/h_c_robustness_within/value"]
    assert links["value"][False] == pytest.approx(headline)
    assert table["effective_rate"].tolist() == pytest.approx([0, 0.19])
    assert (
        table[[*MEASURES, *(f"control_{m}" for m in MEASURES), "smearing_shuffled"]]
        .notna()
        .all(axis=None)
    )

    journal = JournalStorage(JournalFileBackend(str(next(tmp_path.rglob("studies.journal")))))
    for trial in optuna.load_study(study_name=study.study_name, storage=journal).trials:
        run = client.get_run(trial.user_attrs["run_id"])
        assert (run.data.tags["optuna.trial"], run.data.tags["mlflow.parentRunId"]) == (
            str(trial.number),
            run_id,
        )
        assert (run.data.metrics["robustness"], run.data.metrics["rate"]) == (
            trial.value,
            trial.params["rate"],
        )
        losses = [point.value for point in client.get_metric_history(run.info.run_id, "train_loss")]
        assert losses[0] > losses[-1] and artifact(client, run.info.run_id, "figure.png").exists()

    networks = runs(client, "network")
    assert (
        len(networks) == 12
        and client.get_experiment(networks[0].info.experiment_id).name == "bitexp-networks"
    )
    model = as_module(
        load_file(artifact(client, networks[0].info.run_id, "weights.safetensors")), "tanh"
    )
    data = DigitSource(str(quick["data"]), "").load()
    curve = bitexp.fgsm_accuracy(
        model, data.test_images, data.test_labels, np.arange(7) / 20, loss="output"
    )
    assert curve.mean() == pytest.approx(networks[0].data.metrics["robustness"])

    page = artifact(client, run_id, "report.html").read_text()
    assert (
        page.count("data:image/png")
        == len(list(artifact(client, run_id, "figures").glob("*.pdf")))
        == 8
    )
    shutil.rmtree(tmp_path / "cache")
    bitexp.redraw_report(run_id, "again")
    assert (tmp_path / "again" / "report.html").read_text() == page


@pytest.mark.usefixtures("unrendered")
def test_extending_a_sweep_computes_and_logs_only_what_is_new(client, quick, tmp_path):
    first = bitexp.dropout_sweep(**quick)
    before = cached(tmp_path, "training")
    wider = bitexp.dropout_sweep(**quick | {"rates": "0,0.1,0.2", "threads": 1})
    assert wider.study.study_name == first.study.study_name and len(wider.study.trials) == 3
    pd.testing.assert_frame_equal(wider.table[:2], first.table)
    bitexp.dropout_sweep(**quick | {"replicates": 3})
    assert [len(runs(client, level)) for level in ("sweep", "trial", "network")] == [3, 5, 8]
    rescored = bitexp.dropout_sweep(**quick | {"fgsm_epsilons": "0,0.02"})
    assert (
        rescored.table["fgsm_accuracy_0.02"].notna().all()
        and rescored.study.study_name != first.study.study_name
    )
    after = cached(tmp_path, "training")
    assert len(after) == 8 and before.items() <= after.items()


@pytest.mark.usefixtures("unrendered")
def test_the_seed_and_the_data_decide_the_numbers(client, quick, tmp_path, digits):
    def measures(**changes):
        return bitexp.dropout_sweep(
            **quick | {"rates": 0.1, "replicates": 1, "data": "own"} | changes
        ).table[MEASURES]

    shutil.copytree(quick["data"], "own")
    first = measures()
    pd.testing.assert_frame_equal(measures(cache="empty", experiment_name="other"), first)
    assert not measures(seed=1).equals(first)
    write_idx_set(tmp_path / "own", digits[0][:300], digits[1][:300], 200)
    assert not measures().equals(first)


def test_no_convergence_and_too_few_replicates_are_said_plainly(client, quick):
    table, study, run_id = bitexp.dropout_sweep(
        **quick | {"epochs": None, "max_epochs": 2, "control_steps": 8, "replicates": 1}
    )
    assert (
        table["converged"].tolist() == [0, 0]
        and "robustness" not in table
        and "control_h_c" in table
    )
    assert "--epochs" in table["notes"][0] and {t.state.name for t in study.trials} == {"PRUNED"}
    page = artifact(client, run_id, "report.html").read_text()
    assert "not enough data" in page and ">nan" not in page
    assert np.isfinite(list(client.get_run(run_id).data.metrics.values())).all()


def test_networks_that_have_not_learnt_get_no_verdict_and_the_cause_is_named(client, quick):
    table, _, run_id = bitexp.dropout_sweep(**quick | {"protocol": "described", "replicates": 5})
    assert table["test_accuracy"].max() < 0.65 and table["converged"].tolist() == [0, 0]
    assert table["notes"].str.contains("5 of 5 networks have not learnt.*--epochs").all()
    assert {run.data.metrics["converged"] for run in runs(client, "network")} == {0}
    verdicts = set(pd.read_csv(artifact(client, run_id, "claims.csv"))["verdict"])
    assert verdicts == {"not tested", "too few networks have learnt"}
    page = artifact(client, run_id, "report.html").read_text()
    assert "0 of 10 networks converged. 10 of 10 networks have not learnt" in page


def test_a_search_without_a_winner_fails(client, quick):
    with pytest.raises(bitexp.SweepError, match=r"no winner.*--epochs"):
        bitexp.dropout_sweep(
            **quick | {"epochs": "", "max_epochs": 1, "control_steps": 0}, sampler="tpe"
        )


def test_described_protocol_and_tests_along_weight_decay(client, quick):
    table, _, run_id = bitexp.dropout_sweep(
        **quick | {"protocol": "described", "rates": 0.2, "weight_decays": "1e-3,0"}
    )
    assert table["smearing"].equals(table["smearing_pairwise"]) and table["effective_rate"][
        0
    ] == pytest.approx(0.2)
    assert set(pd.read_csv(artifact(client, run_id, "tests.csv"))["trial"]) == {"weight_decay 0"}
    curves = {"robustness_by_rate", "robustness_by_weight_decay"}
    assert curves < set(client.get_run(run_id).data.metrics)
    assert all(run.info.run_name.endswith(" described") for run in runs(client, "network"))


def test_a_search_validates_resumes_and_tests_its_winner_once(client, quick, tmp_path):
    settings = quick | {
        "sampler": "tpe",
        "rates": "0..0.3",
        "widths": "4..9",
        "objective": "h_c",
        "direction": "min",
    }
    first = bitexp.dropout_sweep(**settings, trials=3)
    table, study, run_id = bitexp.dropout_sweep(**settings, trials=7)
    pd.testing.assert_frame_equal(table[:3], first.table[:3])
    assert table["side"].tolist() == ["validation"] * 7 + ["test"] and len(study.trials) == 7
    assert table["smearing_images"].iloc[[0, -1]].tolist() == [pytest.approx(80, abs=2), 100]
    assert (
        table["rate"].iloc[-1] == study.best_params["rate"]
        and study.best_value == table["h_c"][:7].min()
    )
    assert client.get_run(run_id).data.metrics["winner_h_c"] == table["h_c"].iloc[-1]
    assert {"objective.png", "history.png", "importance.png"} <= {
        path.name for path in artifact(client, run_id, "figures").iterdir()
    }
