"""Every way in gives the same numbers."""

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import artifact
from torch.utils.data import TensorDataset

import bitexp
from bitexp.detection.results import DETECTION_METRICS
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


@pytest.mark.usefixtures("unrendered")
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
    detected = bitexp.detect_sweep(
        **common, features="selected", attacks="fgsm", epsilons="60/255"
    ).table.iloc[0]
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
