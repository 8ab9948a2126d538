"""Models side by side, and results that lead back to images and units."""

import copy

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file
from support import WNIDS, artifact, cached, fitted, flags, mlp, runs
from torch import nn
from torch.nn.utils import prune

import bitexp
from bitexp.analysis.labels import output_positions
from bitexp.cli import main

GREY = {"mean": 0, "std": 1, "size": 28, "quiet": True}


def read(folder, names):
    return np.stack([Image.open(folder / name) for name in names])[:, None]


def test_each_model_is_a_trial_and_cka_is_that_of_their_bits(
    client, cnn, pixels, digits, photos, tmp_path
):
    models = {"cnn": cnn, "gelu": fitted(lambda: mlp(nn.GELU), pixels, digits[1])}
    models["linear"] = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    settings = GREY | {"data": photos, "epsilons": 0.1, "class_names": [*WNIDS, "8", "9"]}
    table, study, run_id = bitexp.compare_sweep(models=models, cka="unbiased", **settings)
    assert table["model"].tolist() == list(models) and len(study.trials) == 3
    names = [f"{wnid}/{path.name}" for wnid in WNIDS for path in (photos / wnid).iterdir()]
    labels = np.repeat(range(8), 40)
    for row, model in enumerate(list(models.values())[:2]):
        right = bitexp.pgd_accuracy(model, read(photos, names), labels, [0, 0.1])
        assert table.loc[row, ["accuracy", "pgd_robustness"]].tolist() == right.tolist()
    assert table[["fiedler_accuracy", "smearing", "h_c"]][:2].notna().all(axis=None)
    assert "fiedler skipped" in table["notes"][2] and not np.isnan(table["h_c"][2])

    tested = pd.read_csv(artifact(client, table["run_id"][0], "assignments.csv"))["file"].unique()
    bits = [bitexp.extract_bits(models[name], read(photos, tested)) for name in ("cnn", "gelu")]
    logged = pd.read_csv(artifact(client, run_id, "cka.csv"))
    expected = bitexp.layer_similarity(*bits, unbiased=True)
    np.testing.assert_allclose(logged["cka"], expected.to_numpy().ravel(), atol=1e-4)
    page = artifact(client, run_id, "report.html").read_text()
    assert "Layer-by-layer similarity" in page and "CKA leaves out linear" in page
    bitexp.redraw_report(run_id, "again")
    assert (tmp_path / "again/report.html").read_text() == page

    before = cached(tmp_path, "measure")
    models["gelu"][-1].bias.data[0] += 100
    again = bitexp.compare_sweep(models=models, cka="unbiased", **settings).table
    assert before.items() < cached(tmp_path, "measure").items()
    assert (again["run_id"] == table["run_id"]).tolist() == [True, False, True]
    assert again["accuracy"][1] == 1 / 8


def test_the_command_compares_checkpoints(client, small_model, photos, cnn, capsys):
    untrained = copy.deepcopy(cnn)
    untrained.fc1.reset_parameters()
    torch.save(untrained.state_dict(), "untrained.pt")
    options = {"models": small_model["model"], "weights": "untrained.pt,-", "data": photos} | GREY
    assert main(["compare", *flags(options | {"measures": "accuracy,fiedler"})]) == 0
    found = {run.data.params["model"]: run.data.metrics for run in runs(client, "trial")}
    assert found["untrained.pt"]["probe_accuracy"] < found[small_model["model"]]["probe_accuracy"]
    assert "accuracy skipped: the labels are text; set class_names" in capsys.readouterr().out
    assert main(["compare", *flags(options | {"models": "a,b,c"})]) == 2
    assert main(["compare", *flags(options | {"weights": "missing.pt,-"})]) == 2
    assert "missing.pt: there is no weights file" in capsys.readouterr().err


def backbones():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Dinov2Config(**sizes, image_size=28, patch_size=7, num_channels=1)
    resnet = timm.create_model("test_resnet", in_chans=1, num_classes=0)
    cut = nn.Sequential(*list(timm.create_model("test_resnet", in_chans=1).children())[:-1])
    mobile = timm.create_model("lcnet_035", in_chans=1)
    mobile.classifier = nn.Sequential(nn.Dropout(), nn.Identity())
    for layer in mobile.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    found = transformers.Dinov2Model(config), resnet, nn.Sequential(resnet), cut, mobile
    return [model.eval() for model in found]


def test_a_backbone_gets_the_measures_that_need_no_logits(pixels, digits):
    images, labels = pixels[:200], np.array(list("abcdefghij"))[digits[1][:200]]
    for backbone in backbones():
        record = bitexp.analyse_model(backbone, images, labels, class_pairs=2, units=8)
        skipped = [note.split()[0] for note in record.notes if "backbone with no head" in note]
        assert skipped == ["accuracy", "robustness", "detection", "h_c"]
        outputs = backbone(images)
        hidden = getattr(outputs, "pooler_output", outputs).detach()
        rows, units = record.arrays["relay_rows"], record.arrays["relay_units"]
        expected = bitexp.smearing(bitexp.relay_matrix(hidden[rows][:, units], labels[rows]))
        assert record.metrics["smearing"] == pytest.approx(expected)
        assert "fiedler_accuracy" in record.metrics
        with pytest.raises(bitexp.InputError, match="backbone"):
            bitexp.fgsm_accuracy(backbone, images, digits[1][:200], [0.1])


@pytest.mark.parametrize("family", ["ViT", "Swin", "ConvNext", "EfficientNet"])
def test_a_hugging_face_classifier_works_in_every_measure(pixels, digits, family):
    shared = {"image_size": 35, "num_channels": 1, "num_labels": 10}
    sizes = {
        "ViT": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
        "Swin": {"embed_dim": 8, "depths": [2], "num_heads": [2]},
        "ConvNext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
        "EfficientNet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
    }[family] | ({"patch_size": 7, "intermediate_size": 32} if family == "ViT" else {})
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**shared, **sizes, initializer_range=0.5)
    model = getattr(transformers, f"{family}ForImageClassification")(config)
    images = nn.functional.pad(pixels[:60], (3, 4, 3, 4))
    record = bitexp.analyse_model(model, images, digits[1][:60] % 3, epsilons=[0.3], layers="last")
    expected = {"accuracy", "robustness", "probe_accuracy", "attack_success", "smearing", "h_c"}
    assert expected <= set(record.metrics), record.notes


def test_classes_find_their_outputs():
    assert output_positions(WNIDS[:2], 1000, numbers={WNIDS[0]: 0, WNIDS[1]: 1}) == {
        WNIDS[0]: 0,
        WNIDS[1]: 52,
    }
    named = output_positions(
        ["cat", "dog"], 2, numbers={"cat": 0, "dog": 1}, published=["Dog", "Cat"]
    )
    assert named == {"cat": 1, "dog": 0}
    assert output_positions(["cat", "x"], 3, numbers={"cat": 2, "x": 0}) == {"cat": 2, "x": 0}


def test_a_partition_leads_back_to_its_images_and_units(client, small_model, photos, cnn):
    table, _, run_id = bitexp.fiedler_sweep(**small_model, data=photos, layers="capped", k=40)
    rows = pd.read_csv(artifact(client, table["run_id"][0], "assignments.csv"))
    assert 1 - rows["misassigned"].mean() == table["fiedler_accuracy"][0] < 1
    assert set(rows.query("`class` == 'tench'")["file"].str[:9]) == {WNIDS[0]}
    assert (rows.groupby("cluster")["assigned"].nunique() == 1).all()

    wrong = rows[rows["misassigned"]]["file"]
    page = artifact(client, run_id, "report.html").read_text()
    assert wrong.iloc[0] in page and rows[~rows["misassigned"]]["file"].iloc[0] not in page
    picture = load_file(artifact(client, run_id, "misassigned.safetensors"))["pictures"][0, ..., 0]
    original = Image.open(photos / wrong.iloc[0]).resize((96, 96), Image.Resampling.BILINEAR)
    assert np.abs(picture - np.asarray(original, float)).max() <= 2

    bits = pd.read_csv(artifact(client, table["run_id"][0], "selected_bits.csv"))
    places = np.ravel_multi_index(bits[["channel", "row", "column"]].to_numpy().T, (32, 6, 6))
    assert places.tolist() == bits["bit"].tolist() and len(bits) == 40


@pytest.mark.usefixtures("unrendered")
def test_published_models_keep_their_own_preprocessing(client, real_data, capsys):
    models = (
        "timm/vit_small_patch16_224.augreg_in21k_ft_in1k,microsoft/resnet-50,facebook/dinov2-small"
    )
    options = {"models": models, "data": real_data / "paper-classes", "images_per_class": 3}
    assert (
        main(["compare", *flags(options | {"measures": "accuracy,fiedler", "layers": "last"})]) == 0
    )
    assert "mean 0.5,0.5,0.5" in capsys.readouterr().err
    found = {run.data.params["model"]: run.data.metrics for run in runs(client, "trial")}
    assert [found[name].get("accuracy", 0) > 0.7 for name in models.split(",")] == [
        True,
        True,
        False,
    ]
    assert all("probe_accuracy" in metrics for metrics in found.values())


class Unusual(nn.Module):
    """Takes its channels last, has a pruned layer, and returns two unnamed tensors."""

    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(3, 30), nn.Linear(30, 3)
        prune.l1_unstructured(self.hidden, "weight", 0.2)

    def forward(self, x):
        features = self.hidden(x).relu().mean(dim=(1, 2))
        return self.head(features), features


def test_an_unusual_module_is_compared_on_the_measures_that_apply(client):
    model, labels = Unusual(), torch.arange(60) % 3
    data = torch.utils.data.TensorDataset(
        torch.eye(3)[labels, None, None] * torch.rand(60, 8, 8, 3), labels
    )
    torch.save(model.state_dict(), "own.pt")
    options = {"measures": "smearing,accuracy", "units": 4}
    table = bitexp.compare_sweep(
        models=model, weights="own.pt", data=data, quiet=True, **options
    ).table
    assert "accuracy skipped: the model must return logits" in table["notes"][0]
    assert table["smearing"][0] == bitexp.analyse_model(model, data, **options).metrics["smearing"]
