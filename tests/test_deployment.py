"""The detector for deployment, from its sweep to a server."""

import json
import os
import shutil
import urllib.error
import urllib.request
import zipfile
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from support import (
    artifact,
    command,
    free_port,
    is_listening,
    mlp,
    running,
    runs,
    studied,
    wait_until,
)
from torch import nn

import bitexp
from bitexp.attacks.base import run_attack
from bitexp.attacks.linf import FGSM
from bitexp.cli import main

BRIEF = {"pgd_steps": 4, "apgd_steps": 4, "ddn_steps": 8, "epsilons": "60/255", "quiet": True}


@pytest.fixture
def spare(digits, tmp_path):
    """Forty clean digits that no sweep here uses, as files and as RGB arrays."""
    (tmp_path / "spare").mkdir()
    for index, image in enumerate(digits[0][3000:3040]):
        Image.fromarray(image).save(tmp_path / f"spare/{index:02}.png")
    return digits[0][3000:3040, :, :, None].repeat(3, axis=3)


def post(port, images):
    body, kind = json.dumps({"inputs": images}).encode(), {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, kind)
    with urllib.request.urlopen(request) as response:
        return pd.DataFrame(json.load(response)["predictions"])


@pytest.mark.usefixtures("unrendered")
def test_one_detector_is_fitted_registered_served_and_recalibrated(
    client, small_model, photos, cnn, spare, tmp_path, capsys
):
    shutil.copytree(photos, "data")
    shutil.copytree(small_model["model"], "model")
    settings = small_model | BRIEF | {"data": "data", "model": "model", "images_per_class": 30}
    table, _, run_id = bitexp.detect_sweep(
        config="deploy", adaptive=True, adaptive_images=8, adaptive_steps=15, **settings
    )
    (found,) = table.to_dict("records")
    assert found["svm_caught"] > 0.9 and found["clean_flagged"] < 0.2
    assert found["adaptive_images"] == 8 and found["adaptive_caught"] < found["svm_caught"]
    assert {f"bits_minus_{name}_auroc_low" for name in ("floats", "squeezing", "margin")} <= set(
        found
    )
    flagged = pd.read_csv(artifact(client, found["run_id"], "flagged.csv")).query("method == 'svm'")
    attacks = ["apgd 60/255", "ddn", "fgsm 60/255", "pgd 60/255"]
    assert sorted(flagged.query("is_attack")["images"]) == sorted(attacks * 2)
    assert "adaptive attack evades" in artifact(client, run_id, "report.html").read_text()
    logged = pd.read_csv(artifact(client, found["run_id"], "scores.csv")).query("kind == 'clean'")

    for name in ("data", "model", "cache"):
        shutil.rmtree(name)
    detector = bitexp.load_detector(run_id)
    scores = detector.score([photos / name for name in logged["image"]])["score"]
    np.testing.assert_allclose(scores, logged["score"], atol=1e-3)
    local = detector.score("spare")
    assert (
        local["prediction"].tolist()
        == cnn(torch.tensor(spare[:, None, ..., 0]) / 255).argmax(1).tolist()
    )
    tensor, pictures = torch.tensor(spare).permute(0, 3, 1, 2), list(map(Image.fromarray, spare))
    for form in (spare, tensor, tensor / 255, pictures, spare[..., 0]):
        assert detector.score(form)["score"].tolist() == local["score"].tolist()
    assert detector.score(pictures[3])["score"][0] == pytest.approx(local["score"][3], abs=1e-3)
    for bad, cause in (
        (tensor * 1.0, "image 0: floats must lie in"),
        ([pictures[0], np.full((28, 28), np.nan)], "image 1: the images hold NaN"),
        (np.zeros((2, 7, 28, 28)), "not that of a picture"),
        (spare[:3, ..., 0], "3 grey images or one in colour"),
        ([None], "a NoneType is not"),
        ("nowhere.png", "no such file"),
    ):
        with pytest.raises(bitexp.InputError, match=cause):
            detector.score(bad)

    folder = artifact(client, run_id, "detector")
    assert not [path for path in folder.rglob("*") if path.suffix in (".pkl", ".pth", ".nbc")]
    with zipfile.ZipFile(next(folder.rglob("*.pt2"))) as archive:
        contents = [archive.read(name) for name in archive.namelist()]
    assert not any(b"data.pkl" in each or b"support.py" in each for each in contents)
    mlflow.register_model(f"runs:/{run_id}/detector", "guard")
    port, uri = free_port(), "models:/guard/1"
    serve = command("mlflow", "models", "serve", "-m", uri, "--env-manager", "local", "-p", port)
    with running([*serve, "-h", "127.0.0.1"], env=os.environ | {"BITEXP_CACHE": "/dev/null/none"}):
        expected = local.drop(columns="image")
        pd.testing.assert_frame_equal(
            bitexp.score_images(uri, spare).drop(columns="image"), expected
        )
        assert main(["calibrate", run_id, "spare", "--false-positive-rate", "0.2"]) == 0
        recalibrated = bitexp.load_detector(capsys.readouterr().out.strip())
        wait_until(lambda: is_listening(port))
        pd.testing.assert_frame_equal(post(port, spare.tolist()), expected)
        with pytest.raises(urllib.error.HTTPError, match="400"):
            post(port, spare[..., 0].tolist())
    assert recalibrated.false_positive_rate == 0.2
    assert recalibrated.score("spare")["flagged"].sum() == 7
    with pytest.raises(bitexp.InputError, match="there are 1;"):
        detector.recalibrated([pictures[0]] * 20)
    assert main(["calibrate", run_id, "spare", "--false-positive-rate", "0.01"]) == 2
    assert "needs 99 clean images" in capsys.readouterr().err


@pytest.mark.usefixtures("unrendered")
def test_a_trial_loads_as_a_pyfunc_and_a_folder_sets_its_threshold(
    client, small_model, photos, spare
):
    settings = small_model | BRIEF | {"data": photos, "images_per_class": 12, "attacks": "fgsm"}
    table = bitexp.detect_sweep(
        **settings, calibration="spare", false_positive_rate=0.1, k=20
    ).table
    assert table["features"].tolist() == ["selected", "stability"]
    for run_id in table["run_id"]:
        scored = mlflow.pyfunc.load_model(f"runs:/{run_id}/detector").predict(spare)
        # The threshold is the 37th of 40 scores, which rounding can put on either side.
        assert (scored["score"] > 1e-6).sum() == 3 and (scored["score"] < -1e-6).sum() >= 30
    with pytest.raises(bitexp.InputError, match=r"0\.001 needs 999 clean images"):
        bitexp.detect_sweep(**settings, false_positive_rate=0.001, k=20)
    with pytest.raises(bitexp.InputError, match="add --threshold calibrated"):
        bitexp.detect_sweep(**settings, config="random", calibration="spare")
    assert len(runs(client, "sweep")) == 1


@pytest.mark.usefixtures("unrendered")
def test_a_deployed_transformer_takes_its_weights_file_along(client, photos, spare):
    torch.manual_seed(0)
    torch.save(timm.create_model("test_vit", num_classes=8).state_dict(), "weights.pt")
    options = {"model": "timm/test_vit", "weights": "weights.pt", "attacks": "fgsm", "pairs": "all"}
    run_id = bitexp.detect_sweep(
        **BRIEF | options,
        config="deploy",
        data=photos,
        images_per_class=10,
        classes="0,1,52,53,159",
    ).run_id
    Path("weights.pt").unlink()
    assert bitexp.load_detector(run_id).score(spare[:2])["score"].notna().all()
    assert artifact(client, run_id, "detector/data/contents/weights.safetensors").is_file()


def test_supplied_test_images_meet_a_detector_fitted_on_other_attacks(
    client, small_model, cnn, digits, tmp_path
):
    for row in range(3000, 3100):
        side = "train/old" if row < 3070 else "val/new"
        (folder := tmp_path / "data" / side).mkdir(parents=True, exist_ok=True)
        Image.fromarray(digits[0][row]).save(folder / f"{row}.png")
    images = torch.from_numpy(digits[0][3070:3100, None])
    (tmp_path / "attacked").mkdir()
    for row, image in enumerate(
        run_attack(FGSM(60 / 255), studied(cnn, images), images, []).images
    ):
        Image.fromarray(image[0].numpy()).save(f"attacked/{3070 + row}.png")
    made, supplied = bitexp.detect_sweep(
        **small_model | BRIEF,
        data="data",
        attacks="fgsm",
        adversarial="attacked",
        features="stability",
    ).table.to_dict("records")
    assert "cover only the test side" in supplied["notes"]
    assert supplied["attack_success"] == supplied["test_pairs"] / 30
    assert (supplied["svm_caught"], supplied["svm_auroc"]) == (
        made["svm_caught"],
        made["svm_auroc"],
    )
    assert made["unseen_classes_flagged"] == made["clean_flagged"]


def test_the_baselines_run_on_a_model_without_gates(client, photos, pixels, digits):
    from support import fitted

    model = fitted(lambda: mlp(nn.Identity), pixels, digits[1])
    options = {"mean": 0, "std": 1, "size": 28, "attacks": "fgsm", "images_per_class": 15}
    (row,) = bitexp.detect_sweep(model=model, data=photos, **BRIEF, **options).table.to_dict(
        "records"
    )
    baselines = {f"{name}_caught" for name in ("latent", "squeezing", "margin", "mahalanobis")}
    assert baselines <= set(row) and "svm_auroc" not in row and "no gates" in row["notes"]


def test_the_adaptive_attack_beats_selected_bits(client, small_model, photos):
    options = {"features": "selected", "layers": "capped", "k": 200, "attacks": "fgsm"}
    table = bitexp.detect_sweep(
        **small_model | BRIEF | options,
        data=photos,
        images_per_class=20,
        adaptive=True,
        adaptive_images=16,
    ).table
    assert table["evasion_rate"][0] < 0.1 and table["adaptive_evasion_rate"][0] > 0.5


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x / 255 if x.max() > 2 else x)


def test_a_module_that_cannot_be_exported_keeps_its_results(client, cnn, digits, spare):
    # The first five calibration files are in the data too.
    data = list(zip(digits[0][2925:3005, None], digits[1][2925:3005], strict=True))
    options = {"model": Branching(cnn), "data": data, "calibration": "spare", "attacks": "fgsm"}
    table, _, run_id = bitexp.detect_sweep(config="deploy", **BRIEF, **options)
    assert "cannot be exported" in table["notes"][0] and table["svm_caught"][0] > 0.8
    assert "set on 35 images" in client.get_run(run_id).data.tags["bitexp.notes"]
    assert len(bitexp.load_detector(run_id, model=options["model"]).score(spare)) == 40
