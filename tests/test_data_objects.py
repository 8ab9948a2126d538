"""Data sets, loaders and data modules, normalised or not, through every way in."""

import subprocess
import sys

import datasets
import lightning.pytorch as pl
import mlflow
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import WNIDS, artifact, flags, runs
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import bitexp
from bitexp.cli import main
from bitexp.data.batching import rebatched
from bitexp.data.streams import Batch

SCALING = {"mean": 0.13, "std": 0.31}
QUICK = {"epsilons": [0.1], "class_pairs": 2, "k": 30, "layers": "last"}


class Denormalise(nn.Module):
    def forward(self, x):
        return x * SCALING["std"] + SCALING["mean"]


class Module(pl.LightningDataModule):
    def __init__(self, data):
        super().__init__()
        self.data, self.times_set_up = data, 0

    def setup(self, stage):
        self.parts = torch.utils.data.random_split(self.data, [0.6, 0.4])
        self.times_set_up += 1

    def train_dataloader(self):
        return DataLoader(self.parts[0], 7, shuffle=True, drop_last=True)

    def val_dataloader(self):
        return [DataLoader(self.parts[1], 7)]


@pytest.fixture(scope="module")
def data(pixels, digits):
    return pixels[-120:], torch.from_numpy(digits[1][-120:])


@pytest.fixture(scope="module")
def expected(cnn, data):
    return bitexp.analyse_model(cnn, *data, **QUICK).metrics


def hugging_face(images, labels):
    pictures = [Image.fromarray((image[0] * 255).round().byte().numpy()) for image in images]
    return datasets.Dataset.from_dict({"image": pictures, "label": labels.tolist()})


def dictionaries(images, labels):
    return [{"pixel_values": x, "labels": y} for x, y in zip(images, labels, strict=True)]


FORMS = {
    "data set": TensorDataset,
    "shuffling loader": lambda *d: DataLoader(TensorDataset(*d), 7, shuffle=True, drop_last=True),
    "loader of dictionaries": lambda *d: DataLoader(dictionaries(*d), 50),
    "shuffling batch sampler": lambda *d: DataLoader(
        TensorDataset(*d), batch_sampler=BatchSampler(RandomSampler(d[0]), 8, True)
    ),
    "generator of batches": lambda x, y: zip(x.split(9), y.split(9), strict=True),
    "one-hot labels": lambda x, y: TensorDataset(x, nn.functional.one_hot(y)),
    "Hugging Face": hugging_face,
    "streamed Hugging Face": lambda *d: hugging_face(*d).to_iterable_dataset(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_numbers_of_the_arrays(cnn, data, expected, form):
    def made():
        return FORMS[form](*data)

    assert bitexp.analyse_model(cnn, made(), **QUICK).metrics == pytest.approx(expected)
    assert bitexp.fgsm_accuracy(cnn, made(), epsilons=[0.1]) == expected["robustness"]
    assert bitexp.pgd_accuracy(cnn, made(), epsilons=[0.1]) == expected["pgd_robustness"]
    assert bitexp.hessian_correlation(cnn, made()) == pytest.approx(expected["h_c"])
    found, right = (bitexp.extract_bits(cnn, each, 2)["capped"] for each in (made(), data[0]))
    assert np.array_equal(found, right)


def test_normalised_inputs_give_the_numbers_of_plain_ones(cnn, data, expected):
    model = nn.Sequential(Denormalise(), cnn)
    loader = DataLoader(TensorDataset((data[0] - 0.13) / 0.31, data[1]), 16)
    found = bitexp.analyse_model(model, loader, **QUICK, **SCALING).metrics
    assert found == pytest.approx(expected, abs=1e-4)
    assert bitexp.fgsm_accuracy(model, loader, None, [0.1], **SCALING) == expected["robustness"]
    levels = (data[0] * 255).round().byte()
    first, second = (bitexp.extract_bits(model, x, 2, **SCALING) for x in (loader, levels))
    assert np.array_equal(first["1.capped"], second["1.capped"])
    with pytest.raises(bitexp.InputError, match="give the mean and std"):
        bitexp.fgsm_accuracy(model, loader, epsilons=[0.1])
    with pytest.raises(bitexp.InputError, match="none of their values is negative"):
        bitexp.analyse_model(model, *data, **SCALING)
    with pytest.raises(bitexp.InputError, match="none of their values is negative"):
        bitexp.fgsm_accuracy(model, *data, [0.1], **SCALING)


def test_a_data_module_brings_its_split_and_is_left_as_it_was(cnn, data):
    module, state = Module(TensorDataset(*data)), torch.get_rng_state()
    record = bitexp.analyse_model(cnn, module, measures="accuracy,smearing")
    assert record.metrics["accuracy_images"] == record.metrics["smearing_images"] == 48
    assert module.times_set_up == 0 and torch.equal(torch.get_rng_state(), state)
    module.setup("fit")
    images, labels = (each[module.parts[1].indices] for each in data)
    right = (cnn(images).argmax(dim=1) == labels).numpy().mean()
    assert bitexp.fgsm_accuracy(cnn, module, epsilons=[0]) == right
    assert bitexp.analyse_model(cnn, module, measures="accuracy").metrics["accuracy"] == right
    assert module.times_set_up == 1


def test_the_evaluator_takes_a_loader_and_a_hugging_face_set(client, small_model, data, expected):
    table = mlflow.data.from_huggingface(hugging_face(*data), targets="label")
    loader = {"data": DataLoader(TensorDataset(*data), 16)}
    for given_data, config in ((table, {}), (np.zeros((1, 1)), loader)):
        with mlflow.start_run(experiment_id="0"):
            result = mlflow.models.evaluate(
                small_model["model"],
                given_data,
                targets=np.zeros(1) if config else None,
                model_type="bitexp",
                evaluator_config=config | {"measures": "h_c"},
            )
        assert result.metrics["h_c"] == pytest.approx(expected["h_c"])


@pytest.mark.usefixtures("unrendered")
def test_a_live_model_on_a_loader_equals_the_named_one_on_the_folder(
    client, cnn, small_model, photos
):
    steps = [transforms.Grayscale(), transforms.ToTensor(), transforms.Normalize(0.13, 0.31)]
    whole = ImageFolder(photos, transforms.Compose(steps))
    sides = {"train": [], "val": []}
    for row, (path, label) in enumerate(whole.samples):
        side = "val" if row % 4 == 0 else "train"
        sides[side].append(row)
        (folder := photos.parent / "sides" / side / whole.classes[label]).mkdir(
            parents=True, exist_ok=True
        )
        (folder / path.rpartition("/")[2]).symlink_to(path)
    loaders = {
        side: DataLoader(Subset(whole, rows), 16, shuffle=True) for side, rows in sides.items()
    }
    live = {"model": nn.Sequential(Denormalise(), cnn), "data": loaders, "quiet": True} | SCALING
    named = small_model | {"data": photos.parent / "sides"}
    options = {
        "layers": 2,
        "k": 50,
        "attacks": "pgd",
        "features": "selected",
        "epsilons": 0.2,
        "classes": "tench,52,1",
    }
    first, second = (bitexp.detect_sweep(**each, **options) for each in (live, named))
    for name in ("attack_success", "svm_auroc", "noise_flagged"):
        assert first.table[name][0] == pytest.approx(second.table[name][0], abs=0.02)
    assert client.get_run(first.run_id).data.params["model"] == "<Sequential>"
    logged = pd.read_csv(artifact(client, first.table["run_id"][0], "scores.csv"))
    logged = logged.query("kind == 'clean'")
    with pytest.raises(bitexp.InputError, match="live module"):
        bitexp.load_detector(first.run_id)
    scores = bitexp.load_detector(first.run_id, model=live["model"]).score(logged["image"])
    np.testing.assert_allclose(scores["score"], logged["score"], atol=1e-6)
    assert WNIDS[0] in logged["image"].iloc[0]


def test_the_command_reads_a_hugging_face_set(client, small_model, data):
    rows = hugging_face(*data).cast_column("label", datasets.ClassLabel(names=list("abcdefghij")))
    rows.train_test_split(0.4, seed=0).save_to_disk("saved")
    options = small_model | {"data": "hf:saved", "groups": "a,b", "layers": "last", "k": 20}
    assert main(["fiedler", *flags(options)]) == 0
    assert runs(client, "trial")[0].data.metrics["fiedler_accuracy"] == 1


def test_a_loader_whose_shuffling_cannot_be_undone_must_bring_its_labels(cnn, data, expected):
    loader = type("Own", (DataLoader,), {})(TensorDataset(*data), 8, shuffle=True)
    assert bitexp.fgsm_accuracy(cnn, loader, epsilons=[0.1]) == expected["robustness"]
    with pytest.raises(bitexp.InputError, match="shuffles"):
        bitexp.fgsm_accuracy(cnn, loader, data[1], [0.1])
    with pytest.raises(bitexp.InputError, match="shuffles"):
        bitexp.extract_bits(cnn, loader)


def test_a_live_timm_model_prepares_pictures_of_any_size_and_mode(data):
    model = timm.create_model("test_efficientnet").eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    grey = hugging_face(*data)[:6]["image"]
    pictures = [grey[0], *(p.convert("RGB").resize((30 + i, 40)) for i, p in enumerate(grey[1:]))]
    inputs = torch.stack([transform(picture.convert("RGB")) for picture in pictures])
    found, right = (bitexp.extract_bits(model, each, 1) for each in (pictures, inputs))
    assert np.array_equal(*found.values(), *right.values())
    record = bitexp.analyse_model(model, pictures, model(inputs).argmax(1), measures="accuracy")
    assert record.metrics["accuracy"] == 1


def test_a_grey_picture_among_coloured_ones_is_coloured(data):
    model = nn.Sequential(nn.Conv2d(3, 4, 7, 7), nn.ReLU(), nn.Flatten(), nn.Linear(64, 10))
    grey = hugging_face(*data)[:]["image"]
    mixed = [grey[0], *(picture.convert("RGB") for picture in grey[1:])]
    found = bitexp.analyse_model(model, mixed, data[1], measures="h_c").metrics["h_c"]
    assert found == pytest.approx(
        bitexp.hessian_correlation(model, data[0].expand(-1, 3, -1, -1), data[1])
    )


def test_sides_that_number_their_classes_differently_and_masks_of_test_rows(cnn, data):
    def side(rows, digits):
        own = TensorDataset(data[0][rows], torch.tensor([digits.index(d) for d in data[1][rows]]))
        own.classes = [["zero", "one", "two"][digit] for digit in digits]
        return own

    is_test = (torch.arange(120) >= 60) & ((data[1] == 0) | (data[1] == 2))
    is_train = (torch.arange(120) < 60) & (data[1] < 3)
    sides = {"train": side(is_train, [0, 1, 2]), "val": side(is_test, [0, 2])}
    found = bitexp.analyse_model(cnn, sides, measures="accuracy,h_c").metrics
    used = is_train | is_test
    options = {"test_rows": is_test[used], "measures": "accuracy,h_c"}
    assert found == bitexp.analyse_model(cnn, data[0][used], data[1][used], **options).metrics
    assert found["accuracy_images"] == is_test.sum() and found["accuracy"] > 0.8


def test_a_data_module_without_validation_data_gives_its_test_data(cnn, data, expected):
    module = pl.LightningDataModule.from_datasets(TensorDataset(*data), None, TensorDataset(*data))
    module.val_dataloader = lambda: None
    assert bitexp.fgsm_accuracy(cnn, module, epsilons=[0.1]) == expected["robustness"]


def failing():
    yield torch.zeros(1, 28, 28), 0
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([], "there are no images"),
        (7, "the data is a int"),
        ([{"photo": 1}], "keys photo; the image must be under"),
        ({"first": []}, "parts are first"),
        ([torch.zeros(1, 28, 28)] * 3, "has no labels"),
        ([(torch.zeros(1, 28, side), 0) for side in (28, 29)], "differ in shape"),
        ([(torch.zeros(1, 28, 28), torch.ones(3))] * 2, "one label for each image"),
        ([(torch.zeros(1, 28, 28), 0.5)] * 2, "whole numbers"),
        (failing, "reading the data failed: OSError: the disk is gone"),
    ],
)
def test_data_that_cannot_be_used_gets_one_line(cnn, bad, cause):
    for function in (bitexp.analyse_model, bitexp.hessian_correlation):
        with pytest.raises(bitexp.InputError, match=cause):
            function(cnn, bad() if callable(bad) else bad)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 7))
def test_rebatching_keeps_each_image_with_its_label(sizes, size):
    rows = torch.arange(sum(sizes))
    batches = list(rebatched((Batch(part, part.tolist()) for part in rows.split(sizes)), size))
    assert [(x.tolist(), y) for x, y in batches] == [(r.tolist(),) * 2 for r in rows.split(size)]


PEAK = """
import resource, torch, bitexp
from torch import nn

class Noise(torch.utils.data.Dataset):
    def __init__(self, count): self.count = count
    def __len__(self): return self.count
    def __getitem__(self, row): return torch.rand(3, 48, 48), row % 3

model = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.GELU(), nn.Flatten(), nn.Linear(144, 3))
for count in (2000, 20_000):
    loader = torch.utils.data.DataLoader(Noise(count), 100)
    bitexp.extract_bits(model, loader)
    bitexp.analyse_model(model, loader, measures="accuracy,smearing,h_c")
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of kilobytes")
def test_memory_grows_only_by_what_is_kept_of_each_image():
    small, large = map(float, subprocess.check_output([sys.executable, "-c", PEAK]).split())
    # The further 18,000 images are 500 MB, and their embeddings 10 MB.
    assert large - small < 70
