"""Every way in gives the same numbers, and detection's metrics have their right values."""

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import artifact
from torch.utils.data import TensorDataset

import bitexp
from bitexp.analysis.detection import DETECTION_METRICS, Detection, DetectionOptions
from bitexp.analysis.views import Twins, View
from bitexp.functions.analyse import AnalysisKeywords
from bitexp.settings.measures import MEASURES

OPTIONS = {"epsilons": [0, 60 / 255], "layers": "capped", "k": 60, "groups": "0,1,2+3"}


@pytest.fixture(scope="module")
def split(tmp_path_factory, digits):
    """The same images and split as a folder and as arrays, in the folder's order."""
    root, rows, test_rows = tmp_path_factory.mktemp("split"), [], []
    for digit in range(4):
        for place, row in enumerate(np.flatnonzero(digits[1] == digit)[-35:]):
            folder = root / ("val" if place >= 25 else "train") / str(digit)
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(digits[0][row]).save(folder / f"{place:02}.png")
            test_rows += [len(rows)] * (place >= 25)
            rows.append(row)
    return root, digits[0][rows, None] / np.float32(255), digits[1][rows], test_rows


def test_the_evaluator_and_the_sweeps_give_the_same_numbers(client, small_model, split):
    folder, images, labels, test_rows = split
    with mlflow.start_run(experiment_id=client.create_experiment("evaluation")):
        evaluated = mlflow.models.evaluate(
            small_model["model"],
            images.reshape(len(images), -1),
            targets=labels,
            model_type="classifier",
            evaluators="bitexp",
            evaluator_config=OPTIONS | {"test_rows": test_rows, "input_shape": (1, 28, 28)},
        ).metrics
    common = small_model | {"data": folder, "layers": "capped", "k": 60}
    detected = bitexp.detect_sweep(**common, attacks="fgsm", epsilons="60/255").table.iloc[0]
    for name in (name for name in DETECTION_METRICS if name in evaluated):
        assert detected[name] == pytest.approx(evaluated[name], abs=1e-6), name
    assert evaluated["test_pairs"] > 20
    partitioned = bitexp.fiedler_sweep(**common, groups=OPTIONS["groups"]).table.iloc[0]
    for name in MEASURES["fiedler"].metrics:
        assert partitioned[name] == evaluated[name]
    common["models"] = common.pop("model")
    compared = bitexp.compare_sweep(**common | OPTIONS, measures=list(MEASURES)).table.iloc[0]
    assert compared[list(evaluated)].to_dict() == pytest.approx(evaluated, abs=1e-6)
    assert {name for kind in MEASURES.values() for name in kind.metrics} <= set(evaluated)


def test_a_data_object_is_split_alike_by_the_function_and_the_sweep(client, cnn, split):
    data = TensorDataset(*map(torch.from_numpy, split[1:3]))
    record = bitexp.analyse_model(cnn, data, **OPTIONS, measures="fiedler")
    settings = {name: value for name, value in OPTIONS.items() if name != "epsilons"}
    table = bitexp.fiedler_sweep(model=cnn, data=data, quiet=True, **settings).table
    logged = pd.read_csv(artifact(client, table["run_id"][0], "assignments.csv"))
    own = pd.DataFrame(record.tables["assignments"])
    assert logged[["file", "cluster"]].equals(own[["file", "cluster"]]) and len(own) == 28


def test_editors_see_every_option():
    assert set(AnalysisKeywords.__annotations__) == set(bitexp.AnalysisOptions.model_fields)


def staged(*, bits_show, latent_shows):
    """A detection on 100 images, of which every second is a test image, with a planted attack.

    The attack fools the model on the first 80. It leaves a trace in the bits or the embedding of
    the rows given, lowers the confidence of the first 60, and raises that of the rest.
    """
    rows, nothing = np.arange(100), np.zeros(100, bool)

    def view(in_bits, in_latent, prediction, confidence, distance):
        bits = np.c_[in_bits, np.ones(100, bool)]
        latent = np.c_[8.0 * in_latent, rows // 2 % 2 - 0.5]
        return View(bitexp.Bits.from_array(bits), latent, prediction, confidence, distance)

    clean = view(nothing, nothing, 0 * rows, np.full(100, 0.5), 0.0 * rows)
    confidence = np.where(rows < 60, 0.2, 0.9)
    attacked = view(
        bits_show(rows), latent_shows(rows), 1 * (rows < 80), confidence, 1.0 + 0 * rows
    )
    detection = Detection(clean, 0 * rows, rows % 2 == 1, DetectionOptions())
    return detection.records([Twins(attacked, clean, ~nothing)], [2])[0]


def test_evasion_rate_and_the_baselines_aurocs_worked_out_on_paper():
    found = staged(bits_show=lambda r: r < 60, latent_shows=lambda r: r < 40).metrics
    # Of 50 attempts on test images 40 fool the model: 30 show in the bits, 20 in the embedding.
    assert found["attack_success"] == 0.8 and found["test_pairs"] == 40
    assert found["evasion_rate"] == (40 - 30) / 50
    assert found["svm_auroc"] == (30 + 10 / 2) / 40 and found["svm_accuracy"] == (30 + 40) / 80
    assert found["latent_auroc"] == found["mahalanobis_auroc"] == (20 + 20 / 2) / 40
    assert found["softmax_auroc"] == 30 / 40
    assert found["bits_minus_latent_auroc"] == 0.125


@pytest.mark.parametrize(
    ("in_bits", "in_latent", "verdict"),
    [(80, 20, "bits better"), (20, 80, "latent better"), (60, 58, "inconclusive")],
)
def test_the_verdict_follows_the_planted_truth(in_bits, in_latent, verdict):
    record = staged(bits_show=lambda r: r < in_bits, latent_shows=lambda r: r < in_latent)
    assert record.tags["bitexp.verdict"] == verdict
