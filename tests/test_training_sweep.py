"""Sweeps over a user's own LightningModule."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import own_module
import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningDataModule, seed_everything
from own_module import Small
from safetensors.torch import load_file
from support import artifact, command, flags, runs
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import bitexp
from bitexp.cli import main
from bitexp.data.digits import DigitSource
from bitexp.data.scaling import Scaling
from bitexp.data.training_set import TrainingSet
from bitexp.experiments.user_code import NamedFunction

BRIEF = {"replicates": 1, "epochs": 2, "batch_size": 50, "epsilons": "0,0.1", "quiet": True}
BRIEF |= {"strong_steps": 3}
SHARED = Small()


@pytest.fixture(scope="module")
def sides(idx_folder):
    data = DigitSource(str(idx_folder), "").load()
    pairs = (data.train_images, data.train_labels), (data.test_images, data.test_labels)
    return [
        TensorDataset(torch.from_numpy(x).view(-1, 1, 14, 14) / 255, torch.from_numpy(y))
        for x, y in pairs
    ]


def trainings():
    return Path("trained").stat().st_size if Path("trained").exists() else 0


def numbers(table):
    return table.drop(columns="run_id")


def test_the_run_tree_the_report_and_what_a_longer_sweep_reuses(client, sides, tmp_path):
    axes = {"decay": [0, 0.01], "activation": [nn.Tanh]}
    settings = BRIEF | {"replicates": 3, "objectives": ["strong_robustness", "smearing"]}
    table, study, run_id = bitexp.training_sweep(Small, *sides, axes=axes, **settings)
    assert table[["decay", "activation"]].values.tolist() == [[0, "Tanh"], [0.01, "Tanh"]]
    assert (table["accuracy"] > 0.8).all() and (table["h_c"].abs() <= 1).all()
    assert (table["strong_robustness"] <= table["robustness"]).all()
    assert [each.name for each in study.directions] == ["MAXIMIZE", "MINIMIZE"]
    assert [t.values for t in study.trials] == table[settings["objectives"]].values.tolist()

    networks = [run for run in runs(client, "network") if run.data.metrics["decay"] == 0]
    assert len({run.data.metrics["h_c"] for run in networks}) == 3
    assert np.mean([run.data.metrics["h_c"] for run in networks]) == pytest.approx(table["h_c"][0])
    module = Small(activation=nn.Tanh)
    module.load_state_dict(
        load_file(artifact(client, networks[0].info.run_id, "weights.safetensors"))
    )
    curve = bitexp.fgsm_accuracy(module, sides[1], epsilons=[0, 0.1])
    assert curve.mean() == pytest.approx(networks[0].data.metrics["robustness"])
    assert len(client.get_metric_history(table["run_id"][0], "train_loss")) == 2
    tests = pd.read_csv(artifact(client, run_id, "tests.csv")).set_index(["metric", "trial"])
    assert 0 < tests["p"]["strong_robustness", "decay 0.01"] <= 1
    page = artifact(client, run_id, "report.html").read_text()
    assert page.index("Pareto front") < page.index("Gains under both") < page.index("Spearman cor")

    axes["decay"].append(0.1)
    wider = bitexp.training_sweep(Small, *sides, axes=axes, **settings | {"epsilons": "0,0.2"})
    assert trainings() == 9 and wider.table["h_c"][:2].equals(table["h_c"])
    shutil.rmtree(tmp_path / "cache")
    bitexp.redraw_report(run_id, "again")
    assert (tmp_path / "again" / "report.html").read_text() == page


@pytest.mark.usefixtures("unrendered")
def test_a_killed_sweep_resumes_to_the_undisturbed_table(client, idx_folder, tmp_path):
    settings = BRIEF | {"data": idx_folder, "module": f"{own_module.__file__}:Small"}
    settings |= {"axes": "decay=0,0.01", "replicates": 2}
    Path("at-4").write_text("die")
    assert subprocess.run(command("bitexp", "train", *flags(settings))).returncode == -9
    assert len(runs(client, "trial")) == 1
    resumed = bitexp.training_sweep(**settings).table
    assert trainings() == 5
    assert [run.info.status for run in runs(client, "sweep")] == ["FINISHED", "KILLED"]
    # The process's own seed must make no difference either.
    try:
        seed_everything(7, verbose=False)
        state = torch.get_rng_state()
        undisturbed = bitexp.training_sweep(**settings, cache="new", experiment_name="new").table
    finally:
        del os.environ["PL_GLOBAL_SEED"], os.environ["PL_SEED_WORKERS"]
    assert torch.equal(state, torch.get_rng_state())
    pd.testing.assert_frame_equal(numbers(resumed), numbers(undisturbed), check_exact=True)


def test_a_replicate_that_raises_or_diverges_fails_alone(client, sides):
    Path("at-2").write_text("no room")
    settings = BRIEF | {"axes": {"rate": [0.02, 1e30]}, "replicates": 2}
    table, study, run_id = bitexp.training_sweep(Small, *sides, **settings)
    assert table["failed_networks"].tolist() == [1, 2]
    assert "#1: MemoryError: no room" in table["notes"][0]
    assert "diverged" in table["notes"][1] and np.isnan(table["accuracy"][1])
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "FAIL"]
    failed = [run for run in runs(client, "network") if run.info.status == "FAILED"]
    (scored,) = [run for run in runs(client, "network") if run.info.status == "FINISHED"]
    assert len(failed) == 3 and all("bitexp.stopped" in run.data.tags for run in failed)
    assert table["accuracy"][0] == scored.data.metrics["accuracy"]
    assert "no room" in artifact(client, run_id, "networks.csv").read_text()

    again = bitexp.training_sweep(Small, *sides, **settings).table
    assert again["failed_networks"].tolist() == [0, 2] and len(runs(client, "network")) == 5
    with pytest.raises(bitexp.SweepError, match=r"every network failed.*diverged"):
        bitexp.training_sweep(Small, *sides, **BRIEF, axes={"rate": 1e30})


@pytest.mark.usefixtures("unrendered")
def test_a_module_that_is_more_than_its_weights_is_trained_again(client, sides):
    class Annealed(Small):
        sharpness = 1.0

        def on_train_epoch_end(self):
            self.sharpness *= 3

        def forward(self, images):
            return super().forward(images) * self.sharpness

    first = bitexp.training_sweep(Annealed, *sides, **BRIEF).table
    second = bitexp.training_sweep(Annealed, *sides, **BRIEF | {"strong_steps": 2}).table
    assert trainings() == 2 and second["h_c"].equals(first["h_c"])


HELPER = "SLOPE = 1\ndef first(x):\n    return x * SLOPE\ndef second(x):\n    return x + 1\n"
MAIN = "import helper\ndef build(name):\n    return getattr(helper, name)(2)\n"


@pytest.mark.parametrize(
    ("file", "old", "new", "is_the_same"),
    [
        ("main.py", "(2)", "(3)", False),
        ("main.py", "import helper", "import helper\nhelper.OTHER = 1", False),
        ("helper.py", "SLOPE = 1", "SLOPE = 2", False),
        ("helper.py", "x + 1", "x - 1", False),
        ("main.py", "import helper", "# A comment.\n\nimport helper", True),
    ],
)
def test_any_change_to_the_code_changes_its_digest(file, old, new, is_the_same):
    def digest():
        try:
            return NamedFunction.find("main.py:build").digest
        finally:
            del sys.modules["helper"]

    Path("helper.py").write_text(HELPER)
    Path("main.py").write_text(MAIN)
    before = digest()
    Path(file).write_text(Path(file).read_text().replace(old, new))
    assert (digest() == before) == is_the_same


@pytest.mark.usefixtures("unrendered")
def test_changed_code_or_data_is_trained_anew(client, sides):
    def accuracy(rate, train=sides[0]):
        table = bitexp.training_sweep(lambda: Small(rate=rate), train, sides[1], **BRIEF).table
        return table["accuracy"][0]

    assert accuracy(0.02) == accuracy(0.02) > 0.8 > accuracy(1e-6)
    images, labels = sides[0].tensors
    assert accuracy(0.02, TensorDataset(images.flip(2), labels)) < 0.8 and trainings() == 3


def test_a_search_sees_no_test_image_and_tests_its_front_once(client, sides):
    axes = {"decay": "1e-4..0.3", "epochs": [1, 3]}
    table, study, run_id = bitexp.training_sweep(
        Small, *sides, axes=axes, sampler="tpe", trials=4, objectives="accuracy,h_c", **BRIEF
    )
    searched, tested = (table[table["side"] == side] for side in ("validation", "test"))
    assert set(searched["accuracy_images"]) == {80} and set(tested["accuracy_images"]) == {100}
    front = {trial.params["decay"] for trial in study.best_trials}
    assert set(tested["decay"]) == set(searched["decay"][searched["on_front"]]) == front
    assert trainings() == len(table) == 4 + len(front) and len(study.trials) == 4
    shown = pd.read_csv(artifact(client, run_id, "front.csv"))
    assert shown["test accuracy"].tolist() == tested["accuracy"].tolist()
    assert shown["validation accuracy"][0] == pytest.approx(searched["accuracy"].max())


class Noisy(torch.utils.data.Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, row):
        image, label = self.dataset[row]
        return {"image": image * torch.rand(()), "label": label}


def test_every_form_of_data_gives_the_same_images(sides):
    class Module(LightningDataModule):
        def train_dataloader(self):
            return DataLoader(sides[0], 7, shuffle=True)

        def val_dataloader(self):
            return DataLoader(sides[1])

    def read(data):
        return TrainingSet.read(data, Scaling(), 0)

    levels = [((x * 255).round().byte().numpy(), y.numpy()) for x, y in (s.tensors for s in sides)]
    plain = read(tuple(sides))
    assert read(tuple(levels)).digest == read(tuple(map(list, sides))).digest == plain.digest
    assert len(next(iter(read(Module()).train.shuffled(None, None)))[0]) == 7
    some = read((DataLoader(sides[0], sampler=SubsetRandomSampler(range(50, 90))), sides[1]))
    assert some.train.labels.tolist() == sides[0].tensors[1][50:90].tolist()
    alone = read(sides[0])
    assert len(alone.test.rows) == 80 and not set(alone.test.rows) & set(alone.train.rows)
    augmented = read((Noisy(sides[0]), sides[1]))
    assert augmented.digest == read((Noisy(sides[0]), sides[1])).digest != plain.digest
    first, second = (next(iter(augmented.train.in_order()))["image"] for _ in range(2))
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"axes": {"depth": [1]}}, "do not fit Small.*depth"),
        ({"axes": {"accuracy": [1]}}, "rename the axis"),
        ({"axes": "decay=0..0.1"}, "needs --sampler tpe"),
        ({"axes": "epochs=0,2"}, "whole numbers from 1"),
        ({"build": Small()}, "not the module itself"),
        ({"build": lambda module=SHARED: module}, "the same weights"),
        ({"build": lambda: nn.Linear(2, 2)}, "must return a LightningModule"),
        ({"build": "missing.py:build"}, "there is no file"),
        ({"build": f"{own_module.__file__}:Smal"}, "did you mean 'Small'"),
        ({"objectives": "accuracy,speed"}, "unknown objective 'speed'"),
        ({"relay_layer": "nowhere"}, "nowhere"),
        ({"train": [(torch.zeros(1, 14, 14).byte(), 0)]}, "floats"),
        ({"train": iter([])}, "cannot train on"),
        ({"train": DataLoader([0], sampler=WeightedRandomSampler([1], 1))}, "give its data set"),
        ({"test": (torch.rand(9, 1, 14, 14), torch.arange(9))}, "outputs 0 to 3"),
    ],
)
def test_bad_input_is_refused_before_any_training(sides, changes, message):
    given = {"build": Small, "train": sides[0], "test": sides[1]} | BRIEF | changes
    with pytest.raises(bitexp.InputError, match=message):
        bitexp.training_sweep(**given)
    assert not trainings()


def test_a_recipe_with_a_folder_of_pictures_and_a_trial_that_fails(client, photos, capsys):
    for folder in sorted(photos.iterdir())[:4]:
        shutil.copytree(folder, Path("work/photos") / folder.name)
    shutil.copy(own_module.__file__, "work/mine.py")
    Path("work/recipe.yaml").write_text(
        "data: photos\nmodule: mine.py:Small\nsize: 14\nchannels: 1\naxes:\n  rate: [0.02, 1e30]\n"
    )
    assert main(["train", "--config", "work/recipe.yaml", *flags(BRIEF | {"epochs": 9})]) == 1
    printed = capsys.readouterr()
    assert "diverged" in printed.out and "rate=1e+30" in printed.err
    assert max(run.data.metrics.get("accuracy", 0) for run in runs(client, "trial")) > 0.7
