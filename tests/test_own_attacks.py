import functools
import importlib
import json
import pickle
import random
import subprocess
import sys
import threading

import foolbox
import numpy as np
import pytest
import torch
from support import fitted, mlp, studied
from torch import nn

from bitexp import InputError, analyse_model, pgd_accuracy
from bitexp.attacks.linf import FGSM
from bitexp.attacks.own import PixelModule
from bitexp.experiments.compare import Compare
from bitexp.experiments.detect import Detect
from bitexp.records import Record
from bitexp.reports import compare
from bitexp.reports.analysis import analysis_report
from bitexp.reports.headings import heading
from bitexp.settings.attacks import AttackSettings
from bitexp.settings.images import CompareSettings, DetectSettings
from bitexp.settings.measures import MeasureOptions
from bitexp.store import Store

EPSILONS = [0, 0.02, 0.05]


@pytest.fixture(scope="module")
def model(pixels, digits):
    return fitted(mlp, pixels[:3000], digits[1][:3000])


@pytest.fixture
def analysed(model, pixels, digits):
    data = pixels[-30:], digits[1][-30:]
    return functools.partial(analyse_model, model, *data, measures="robustness", epsilons=EPSILONS)


def one_step(model, images, labels, epsilon):
    images.requires_grad_()
    nn.functional.cross_entropy(model(images), labels).backward()
    return (images + epsilon * images.grad.sign()).clamp(0, 1)


def inverted(model, images, labels):
    return images.neg_().add_(1)


def made(function, epsilon=0.1):
    return AttackSettings.parse({"attacks": [function]}).attack(function.__name__, epsilon)


def test_the_module_has_the_models_logits_and_gradient(model, pixels):
    images, weights = pixels[:3].clone().requires_grad_(), torch.randn(3, 10)
    found = [each(images) for each in (model, PixelModule(studied(model, pixels)))]
    torch.testing.assert_close(*found)
    torch.testing.assert_close(*(torch.autograd.grad(each, images, weights) for each in found))


def test_a_foolbox_attack_works_even_in_inference_mode(model, pixels):
    def foolbox_fgsm(model, images, labels, epsilon):
        wrapped = foolbox.PyTorchModel(model, (0, 1), images.device)
        return foolbox.attacks.FGSM()(wrapped, images, labels, epsilons=epsilon)[1]

    subject = studied(model, pixels)
    with torch.inference_mode():
        images = pixels[:4].clone()
        theirs = made(foolbox_fgsm).perturb(subject, images, None, range(4))
    ours = FGSM(0.1).perturb(subject, images, None, [])
    assert ((ours - theirs).abs() > 1e-6).float().mean() < 1e-3


def test_a_function_is_seeded_by_image_and_leaves_the_images_and_generators_alone(model, pixels):
    def noisy(model, images, labels):
        return images.uniform_().mul_(random.random() * np.random.rand())  # noqa: NPY002

    subject, images = studied(model, pixels), pixels[:3].clone()
    states = torch.get_rng_state(), random.getstate()
    together = made(noisy).perturb(subject, images, None, [7, 8, 2**59])
    assert torch.equal(made(noisy).perturb(subject, images[1:2], None, [8]), together[1:2])
    assert not torch.equal(together[0], together[1]) and torch.equal(images, pixels[:3])
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: (x, x), "a tuple"),
        (lambda x: x[0], "shape"),
        (lambda x: x / 0, "NaN or infinity"),
        (lambda x: x - 0.01, "clamp them"),
        (lambda x: x.clamp(min=0.06), "beyond its epsilon"),
    ],
)
def test_a_wrong_result_is_refused(analysed, spoil, message):
    def faulty(model, images, labels, epsilon):
        return spoil(images)

    with pytest.raises(InputError, match=f"the attack faulty .*{message}"):
        analysed(attacks=[faulty])


def test_attacks_that_cannot_be_used_are_refused():
    lock = threading.Lock()

    def pgd(model, images, labels): ...

    def short(model, images): ...

    def locked(model, images, labels):
        return lock

    def attack(model, images, labels): ...

    for attacks, message in [
        ([pgd], "built-in"),
        ([short], "must take"),
        ([locked], "cache key"),
        ([attack], "attack_success"),
        ([lambda model, images, labels: images], "__name__"),
        ([shifting(1), shifting(2)], "two functions"),
        ("apdg", "did you mean 'apgd'"),
        ([3], "unknown attack"),
        ("all", "is for detect"),
        ([], "at least one"),
    ]:
        with pytest.raises(InputError, match=message):
            MeasureOptions.parse({"attacks": attacks})


def shifting(closed, default=0):
    def shift(model, images, labels, by=default):
        return images + closed + by

    return shift


def test_the_key_covers_defaults_and_closures():
    def keys():
        arguments = [(1,), (2,), (1, 1), (torch.ones(2),), (torch.zeros(2),)]
        return [json.dumps(made(shifting(*each)).parts()) for each in arguments]

    assert len(set(keys())) == 5 and keys() == keys()


MODULE = """
import functools
SCALE = 0.1
class Scaler:
    def factor(self):
        return 0.2
@functools.cache
def offset():
    return 0.3
def mine(model, images, labels):
    from my_helpers import lift
    return images * SCALE * Scaler().factor() + offset() + 0.4 + lift()
"""
HELPERS = "def lift():\n    return 0.5\n"


def test_any_edit_changes_the_key_and_moving_the_code_does_not(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def key(old, new):
        (tmp_path / "my_attacks.py").write_text(MODULE.replace(old, new))
        (tmp_path / "my_helpers.py").write_text(HELPERS.replace(old, new))
        importlib.invalidate_caches()
        parts = made(importlib.import_module("my_attacks").mine).parts()
        del sys.modules["my_attacks"], sys.modules["my_helpers"]
        return parts["attack"]

    assert len({key(f"0.{digit}", "0.9") for digit in range(6)}) == 6
    assert key("", "") == key("SCALE =", "\n\n# A remark.\nSCALE =")


def test_a_function_reaches_a_process_that_lacks_its_module():
    settings = AttackSettings.parse({"attacks": ["ddn", shifting(2, 3)]})
    program = (
        "import pickle, sys; settings = pickle.load(sys.stdin.buffer);"
        "function = settings.attack_functions['shift'];"
        "print(function.call(0, 1, 0), function.digest, 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(settings))
    assert printed.decode().split() == ["6", settings.attack_digests["attack_shift"], "False"]


def test_every_kind_of_attack_is_measured_under_its_name(analysed, model, pixels, digits):
    record = analysed(attacks=["fgsm", "pgd", "apgd", "ddn", one_step, inverted])
    metrics, arrays = record.metrics, record.arrays
    images, labels = pixels[-30:], digits[1][-30:]
    assert record.params["attacks"] == "fgsm,pgd,apgd,ddn,one_step,inverted"
    np.testing.assert_allclose(arrays["pgd_curve"], pgd_accuracy(model, images, labels, EPSILONS))
    assert metrics["apgd_robustness"] <= metrics["robustness"] == metrics["one_step_robustness"]
    right = model(images).argmax(dim=1).numpy() == labels
    fooled = model(1 - images).argmax(dim=1).numpy() != labels
    lengths = np.where(fooled, (1 - 2 * images).flatten(1).norm(dim=1), np.inf)[right]
    assert metrics["inverted_success"] == fooled[right].mean()
    assert metrics["inverted_median_l2"] == pytest.approx(np.median(lengths))
    assert metrics["ddn_success"] == 1 and 0.3 < metrics["ddn_median_l2"] < 2
    assert analysed(pgd_steps=1).metrics["pgd_robustness"] > metrics["pgd_robustness"]


@pytest.mark.parametrize(
    ("attacks", "names", "has_figure"),
    [
        ("fgsm", {"robustness", "zero_gradient"}, True),
        ("apgd", {"apgd_robustness"}, True),
        ("cw", {"cw_success"}, False),
    ],
)
def test_one_attack_alone_is_reported(analysed, attacks, names, has_figure):
    record = analysed(attacks=attacks, cw_rounds=1, cw_steps=1)
    assert {name for name in record.metrics if "_accuracy_" not in name} == names
    section = analysis_report(record).sections[0]
    assert section.name == "robustness" and bool(section.table) != has_figure
    assert bool(section.draw and section.draw()) == has_figure


def test_only_the_steps_of_the_attacks_in_use_enter_the_key():
    options = [{}, {"ddn_steps": 3}, {"pgd_steps": 3}]
    keys = [json.dumps(MeasureOptions.parse(each).attack_parts) for each in options]
    assert keys[0] == keys[1] != keys[2]


@pytest.fixture
def swept(pixels, digits):
    data = torch.utils.data.TensorDataset(pixels[-80:], torch.from_numpy(digits[1][-80:]))
    return {"data": data, "attacks": ["ddn", one_step], "epsilons": 0.1, "device": "cpu"}


def trial(experiment, point):
    for stage in experiment.plan([point]):
        for job in stage.jobs:
            job.run(experiment.store, lambda _: None)
    return experiment.record(point)


def test_compare_reports_the_attacks_that_it_was_given(swept, model):
    settings = CompareSettings.parse(swept | {"models": [model], "measures": "robustness"})
    experiment = Compare.build(settings, Store.at())
    assert experiment.metrics == ["ddn_median_l2", "ddn_success", "one_step_robustness"]
    record = trial(experiment, {"model": "Sequential"})
    table, curves = compare.report(Record(children=[record])).sections
    shown = list(map(heading, table.table[0]))
    assert shown == ["model", "one step robustness", "DDN median L2", "DDN success"]
    assert [axes.get_title() for axes in curves.draw().axes] == ["one_step"]


def test_detect_takes_a_function_and_its_pool_alone_is_the_papers(swept, model):
    experiment = Detect.build(DetectSettings.parse(swept | {"model": model}), Store.at())
    layer = experiment.axes["layer"].values[0]
    point = {"epsilon": 0.1, "layer": layer, "k": 8, "features": "selected"}
    assert "epsilon" not in experiment.canonical(point | {"attack": "ddn"})
    assert trial(experiment, point | {"attack": "one_step"}).metrics["attack_success"] > 0.5
    pooled = DetectSettings.parse(swept | {"model": model, "attacks": "all"})
    assert Detect.build(pooled, Store.at()).axes["attack"].values == ("fgsm", "pgd", "cw", "all")
