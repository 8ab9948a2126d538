"""The remedies of the dropout sweep, and the strong attack that judges them."""

import numpy as np
import pandas as pd
import pytest
import torch
from art.attacks.evasion import AutoProjectedGradientDescent
from art.estimators.classification import PyTorchClassifier
from support import artifact
from test_training import plan
from torch import nn

import bitexp
from bitexp.data.randomness import own_randomness
from bitexp.measures.digit_network import Scoring, Side, score_network
from bitexp.models.stack.epochs import SparseForm
from bitexp.models.stack.network import Network
from bitexp.reports.gains import gains
from bitexp.settings.dropout import DropoutSettings

STEPS = DropoutSettings().strong_steps


@pytest.fixture(scope="module")
def trained(digits):
    form = SparseForm(digits[0][:4000].reshape(4000, -1), digits[1][:4000], 10)
    remedies = {
        "plain": {},
        "adversarial": {"adversarial_epsilon": 0.1},
        "condensed": {"smearing_penalty": 0.5},
    }
    common = {"rate": 0.0, "replicate": 1, "epochs": 30, "learning_rate": 0.004}
    networks = {n: Network.initial(plan(**common, **own), 784, 10) for n, own in remedies.items()}
    for _ in range(30):
        form.advance(list(networks.values()))
    return networks


def scored(network, pixels, digits, count, strong_images=1000):
    side = Side(pixels[-count:].flatten(1), digits[1][-count:])
    scoring = Scoring(
        (0, 0.04, 0.1), "output", STEPS, strong_images, "mutual", "accumulated", "column"
    )
    return score_network(network, side, side, np.arange(10), scoring).metrics


@pytest.mark.parametrize(("name", "epsilon"), [("plain", 0.04), ("adversarial", 0.1)])
def test_the_strong_attack_is_at_most_a_point_above_an_independent_apgd(
    trained, pixels, digits, name, epsilon
):
    model, images, labels = trained[name].module("final")[:-1], pixels[-300:], digits[1][-300:]
    classifier = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), (784,), 10, clip_values=(0, 1), device_type="cpu"
    )
    reference = AutoProjectedGradientDescent(
        classifier, np.inf, epsilon, 2 * epsilon, 100, False, 1, 300, "cross_entropy", False
    )
    with own_randomness():
        theirs = torch.from_numpy(reference.generate(images.flatten(1).numpy(), labels))
    expected = np.mean(model(theirs).argmax(dim=1).numpy() == labels)
    ours = scored(trained[name], pixels, digits, 300)
    assert 0.1 < ours[f"strong_accuracy_{epsilon}"] <= expected + 0.01
    assert ours[f"strong_accuracy_{epsilon}"] < ours[f"fgsm_accuracy_{epsilon}"]


def test_each_remedy_does_its_job_and_a_sample_estimates_the_whole(trained, pixels, digits):
    plain, adversarial, condensed = (scored(n, pixels, digits, 1000) for n in trained.values())
    assert adversarial["strong_accuracy_0.1"] > plain["strong_accuracy_0.1"] + 0.2
    assert condensed["smearing"] < 0.85 * plain["smearing"]
    assert condensed["accuracy"] > plain["accuracy"] - 0.05
    sampled = scored(trained["adversarial"], pixels, digits, 1000, strong_images=300)
    assert sampled["strong_accuracy_0"] == pytest.approx(adversarial["accuracy"])
    assert sampled["strong_robustness"] == pytest.approx(adversarial["strong_robustness"], abs=0.02)


@pytest.mark.parametrize(
    ("fgsm", "strong", "verdict"),
    [
        (0.1, 0.09, "holds"),
        (0.1, 0.03, "under half holds"),
        (0.1, 0.001, "does not hold"),
        (0.001, 0.1, "no gain"),
    ],
)
def test_a_gain_under_fgsm_is_judged_by_the_strong_attack(fgsm, strong, verdict):
    def trial(first, second):
        rows = [
            {"robustness": first + d, "strong_robustness": second + d} for d in (0, 0.005, 0.01)
        ]
        return bitexp.Record(children=[bitexp.Record(metrics=r | {"finished": 1}) for r in rows])

    (gain,) = gains([trial(0.2, 0.1), trial(0.2 + fgsm, 0.1 + strong)])
    assert gain.verdict == verdict
    assert (gain.warning("") is None) == (verdict in ("holds", "no gain"))


def test_a_remedy_is_an_axis_whose_gain_is_reported(client, quick):
    settings = quick | {"rates": 0, "epochs": 30, "replicates": 3, "learning_rate": 0.01}
    table, _, run_id = bitexp.dropout_sweep(**settings, adversarial_epsilons="0,0.15")
    (gain,) = pd.read_csv(artifact(client, run_id, "gains.csv")).to_dict("records")
    assert gain["verdict"] == "holds" and gain["trial"] == "adversarial_epsilon 0.15"
    assert gain["strong_robustness"] == pytest.approx(table["strong_robustness"].diff()[1])
