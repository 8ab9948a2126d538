import csv
import io
import re
import shutil

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import PAPERS_DETECTOR, WNIDS, ViewingCnn, artifact, cached, flags, runs, studied

import bitexp
from bitexp.attacks.base import run_attack
from bitexp.attacks.linf import FGSM
from bitexp.cli import main
from bitexp.data.folders import ImageFolder
from bitexp.detection.results import DETECTION_METRICS
from bitexp.store import Store


@pytest.fixture
def settings(client, small_model, photos):
    return small_model | {"data": photos}


def test_fiedler_comparisons_layers_and_a_new_k(client, cnn, settings, tmp_path):
    groups = "tench,Thunder Snake;tench+goldfish,52+ringneck,monarch"
    table, study, run_id = bitexp.fiedler_sweep(**settings, groups=groups, k=30)
    assert table["comparison"].unique().tolist() == [
        "tench vs thunder snake",
        "tench+goldfish vs thunder snake+ringneck snake vs monarch",
    ]
    assert table["fiedler_images"].tolist() == [16] * 3 + [40] * 3
    sources = ImageFolder(settings["data"]).sources(WNIDS[:2], Store.at(), seed=0)
    images = np.stack([Image.open(source.picture.path) for source in sources])[:, None]
    is_test, is_snake = np.array([(s.is_test, s.label == WNIDS[1]) for s in sources]).T
    for row, bits in enumerate(bitexp.extract_bits(cnn, images).values()):
        chosen = bits.take(bitexp.select_bits(bits[~is_test], is_snake[~is_test], 30))
        agreement = np.mean(bitexp.fiedler_partition(chosen[is_test]).labels == is_snake[is_test])
        assert table["fiedler_accuracy"][row] == max(agreement, 1 - agreement)
    history = client.get_metric_history(run_id, "accuracy_by_layer")
    means = table.groupby("layer")["fiedler_accuracy"].mean().to_dict()
    assert {m.step: m.value for m in history} == pytest.approx(means)
    before = cached(tmp_path, "features")
    again = bitexp.fiedler_sweep(**settings, groups=groups, k="30,10")
    assert cached(tmp_path, "features") == before and len(before) == 3
    assert again.study.study_name == study.study_name and len(runs(client, "trial")) == 12
    bitexp.redraw_report(run_id, "again")
    assert (tmp_path / "again/report.html").read_text() == artifact(
        client, run_id, "report.html"
    ).read_text()


@pytest.mark.usefixtures("unrendered")
def test_weights_are_compared_and_changes_are_never_stale(settings, cnn, tmp_path):
    def sweep():
        return bitexp.fiedler_sweep(
            **settings, groups="tench,goldfish", layers="last", k=8, weights="a.pt,b.pt"
        ).table

    state = cnn.state_dict()
    torch.save(state, "a.pt")
    torch.save(state | {"fc1.weight": state["fc1.weight"] * 0}, "b.pt")
    assert sweep()["fiedler_flagged"].tolist() == [0, 1]
    shutil.copy("a.pt", "b.pt")
    assert sweep()["fiedler_flagged"].tolist() == [0, 0]


@pytest.mark.usefixtures("unrendered")
def test_a_logged_rgb_model_gives_the_same_table_in_both_formats(client, photos):
    torch.manual_seed(0)
    model, example, tables = ViewingCnn().eval(), np.ones((2, 3, 28, 28), np.float32), []
    settings = {"mean": "0,0,0", "std": "1,1,1", "size": 28, "data": photos, "k": 50, "quiet": True}
    for form in ("pt2", "pickle"):
        with mlflow.start_run(experiment_id=client.create_experiment(form)):
            options = {"serialization_format": form, "input_example": example}
            uri = mlflow.pytorch.log_model(model, **options, pip_requirements=[]).model_uri
        result = bitexp.detect_sweep(
            **PAPERS_DETECTOR,
            **settings,
            model=uri,
            attacks="pgd",
            epsilons=0.1,
            images_per_class=13,
        )
        tables.append(result.table.drop(columns="run_id"))
    pd.testing.assert_frame_equal(*tables)
    assert tables[0]["attack_success"][0] > 0.5


def test_class_names_stay_text(client, small_model, photos):
    for wnid, name in zip(WNIDS, ["<script>", "=1+1", "$\\frac$"], strict=False):
        shutil.copytree(photos / wnid, f"set/{name}")
    run_id = bitexp.fiedler_sweep(
        **small_model, data="set", groups="=1+1,<script>,$\\frac$", layers=1, k=9
    ).run_id
    page = artifact(client, run_id, "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page
    cells = [
        cell
        for path in artifact(client, run_id, "").glob("*.csv")
        for row in csv.reader(io.StringIO(path.read_text()))
        for cell in row
    ]
    assert "'=1+1" in cells and not any(cell.startswith("=") for cell in cells)


def test_search_for_the_smallest_k(settings):
    table, study, _ = bitexp.fiedler_sweep(**settings, config="smallest-k", k="1..30", trials=6)
    separating = table[(table["side"] == "validation") & (table["fiedler_accuracy"] >= 0.95)]
    assert study.best_value == separating["k"].min() == table["k"].iloc[-1]


def test_detection_of_every_attack_and_the_saved_detector(
    client, settings, photos, tmp_path, capsys
):
    settings |= {
        "layers": "capped",
        "k": "100,300",
        "cw_rounds": 1,
        "cw_steps": 2,
        "pgd_steps": 4,
        "images_per_class": 20,
    }
    table, _, run_id = bitexp.detect_sweep(
        **PAPERS_DETECTOR, **settings, attacks="all", epsilons="60/255"
    )
    assert table["attack"].tolist() == ["fgsm"] * 2 + ["pgd"] * 2 + ["cw"] * 2 + ["all"] * 2
    fgsm, pgd, cw, pooled = (table.iloc[row] for row in (1, 3, 5, 7))
    # Without calibration only the SVMs have a threshold, and selected bits have no float twin.
    absent = {name for name in DETECTION_METRICS if name not in table}
    assert all(
        re.search("floats|(softmax|mahal|squeez|margin|outputs).*(accuracy|caught)", n)
        for n in absent
    )
    assert fgsm[[name for name in DETECTION_METRICS if name not in absent]].notna().all()
    assert fgsm["svm_auroc_low"] > 0.9
    assert "not enough data" in cw["notes"] and np.isnan(cw["epsilon"])
    assert pooled["test_pairs"] == fgsm["test_pairs"] + pgd["test_pairs"] + cw["test_pairs"]
    transfer = (
        pd.read_csv(artifact(client, run_id, "transfer.csv"))
        .query("k == 300")
        .set_index(["trained_on", "tested_on"])
    )
    assert len(transfer) == 9 and transfer["auroc"]["fgsm 60/255", "fgsm 60/255"] == pytest.approx(
        fgsm["svm_auroc"]
    )

    attacks = cached(tmp_path, "attack")
    bitexp.detect_sweep(**PAPERS_DETECTOR, **settings, attacks="fgsm", epsilons="40/255")
    assert cached(tmp_path, "attack") == attacks

    logged = pd.read_csv(artifact(client, pooled["run_id"], "scores.csv")).query("kind == 'clean'")
    assert logged["image"].is_unique
    assert main(["cache", "--clear"]) == 0 and capsys.readouterr().out.endswith("0.0 MB\n")
    assert main(["score", pooled["run_id"], *(str(photos / name) for name in logged["image"])]) == 0
    np.testing.assert_allclose(
        pd.read_csv(io.StringIO(capsys.readouterr().out))["score"], logged["score"]
    )
    assert len(bitexp.score_images(run_id, photos / WNIDS[0])) == 40
    with pytest.raises(bitexp.InputError, match="holds no detector"):
        bitexp.load_detector(cw["run_id"])


@pytest.mark.usefixtures("unrendered")
def test_supplied_images_equal_the_same_attack_made_here(settings, photos, cnn, tmp_path):
    (tmp_path / "attacked").mkdir()
    for path in photos.glob("*/*.png"):
        image = torch.from_numpy(np.array(Image.open(path)))[None, None]
        Image.fromarray(
            run_attack(FGSM(40 / 255), studied(cnn, image), image, [0]).images[0, 0].numpy()
        ).save(f"attacked/{path.stem}.bmp")
    table = bitexp.detect_sweep(
        **PAPERS_DETECTOR,
        **settings,
        attacks="fgsm",
        epsilons="0,40/255",
        adversarial="attacked",
        layers=2,
        k=99,
    ).table
    unchanged, made, supplied = (table.iloc[row] for row in range(3))
    assert unchanged["attack_success"] == 0 and "not enough data" in unchanged["notes"]
    for name in ("attack_success", "median_l2", "svm_auroc", "noise_flagged"):
        assert supplied[name] == pytest.approx(made[name], abs=0.01)


def test_search_for_the_evasive_epsilon(settings):
    table = bitexp.detect_sweep(
        **PAPERS_DETECTOR,
        **settings,
        config="evasive-epsilon",
        epsilons="20/255..60/255",
        k=20,
        trials=2,
        images_per_class=25,
    ).table
    np.testing.assert_allclose(table["epsilon"] * 255, table["grey_levels"])
    assert table["side"].tolist() == ["validation", "validation", "test"]


@pytest.mark.usefixtures("unrendered")
def test_a_timm_model_through_the_cli(client, photos, capsys):
    model = {"model": "timm/resnet18.a1_in1k"}
    assert main(["layers", *flags(model)]) == 0
    assert "layer4.1.act2" in capsys.readouterr().out
    options = model | {
        "data": photos,
        "groups": "tench,52",
        "layers": "layer4.1",
        "images_per_class": 20,
    }
    assert main(["fiedler", *flags(options)]) == 0
    assert runs(client, "trial")[0].data.metrics["fiedler_train_accuracy"] > 0.9


@pytest.mark.usefixtures("unrendered")
def test_resnet50_separates_tench_from_thunder_snake(client, real_data):
    table = bitexp.fiedler_sweep(
        config="table1", data=real_data / "paper-classes", layers="15-17", quiet=True
    ).table
    assert len(table) == 3 and table["fiedler_accuracy"].min() >= 0.95
