import foolbox
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import fitted, mlp, studied
from torch import nn

from bitexp import InputError, fgsm_accuracy, pgd_accuracy
from bitexp.attacks.base import grey_levels, matched_noise, run_attack
from bitexp.attacks.carlini_wagner import CarliniWagner
from bitexp.attacks.linf import FGSM, PGD
from bitexp.attacks.robustness import fgsm_outcomes
from bitexp.data.scaling import to_levels


@pytest.fixture(scope="module")
def model(pixels, digits):
    return fitted(mlp, pixels[:3000], digits[1][:3000])


@pytest.fixture(scope="module")
def batch(pixels, digits):
    return pixels[-40:], torch.from_numpy(digits[1][-40:])


def test_fgsm_curve_equals_foolbox(model, pixels, digits):
    images, labels, epsilons = (
        pixels[-1000:],
        torch.from_numpy(digits[1][-1000:]),
        [0, 0.02, 0.05, 0.1],
    )
    _, _, fooled = foolbox.attacks.FGSM()(
        foolbox.PyTorchModel(model, (0, 1), "cpu"), images, labels, epsilons=epsilons
    )
    expected = (~fooled & ~fooled[0]).double().mean(dim=1)
    np.testing.assert_allclose(fgsm_accuracy(model, images, labels, epsilons), expected)
    assert (pgd_accuracy(model, images, labels, epsilons) <= expected.numpy() + 0.002).all()


def test_pgd_equals_foolbox(model, batch):
    attack = foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=10, random_start=False)
    _, expected, _ = attack(foolbox.PyTorchModel(model, (0, 1), "cpu"), *batch, epsilons=0.05)
    ours = PGD(0.05, random_start=False).perturb(studied(model, batch[0]), *batch, [])
    assert ((ours - expected).abs() > 1e-6).float().mean() < 1e-3


def test_carlini_wagner_matches_foolbox_in_success_and_distance(model, batch):
    images = batch[0] * 0.8 + 0.1
    labels = model(images).argmax(dim=1)
    attack = foolbox.attacks.L2CarliniWagnerAttack(3, 100, 0.01, initial_const=1, abort_early=False)
    theirs, _, fooled = attack(
        foolbox.PyTorchModel(model, (0, 1), "cpu"), images, labels, epsilons=None
    )
    ours = CarliniWagner(3, 100, rounded=False, step_growth=1).perturb(
        studied(model, images), images, labels, []
    )
    found = ~ours.flatten(1).isnan().any(dim=1)
    assert found.sum() >= fooled.sum() > 35
    distances = [
        (each - images).flatten(1).norm(dim=1)[fooled].median().item() for each in (ours, theirs)
    ]
    assert distances[0] == pytest.approx(distances[1], rel=0.03)


def test_carlini_wagner_succeeds_after_rounding_moves_black_and_flags_failure(model, batch):
    images = to_levels(batch[0])
    result = run_attack(CarliniWagner(2, 100, 0.05), studied(model, images), images, [])
    changed = model(result.images / 255).argmax(dim=1) != model(batch[0]).argmax(dim=1)
    assert result.found.sum() > 30 and changed[result.found].all()
    assert (result.images[images == 0] > 0).any()
    assert not run_attack(CarliniWagner(1, 1), studied(model, images), images, []).found.any()


def test_carlini_wagner_ignores_a_shift_of_all_logits(model, batch):
    shift = nn.Linear(10, 10)
    shift.load_state_dict({"weight": torch.eye(10), "bias": torch.full((10,), -64.0)})
    images, attack = to_levels(batch[0][:8]), CarliniWagner(1, 60, 0.05)
    plain, shifted = (
        run_attack(attack, studied(m, images), images, [])
        for m in (model, nn.Sequential(model, shift))
    )
    assert plain.found.any() and torch.equal(plain.images, shifted.images)


@given(st.integers(0, 40), st.sampled_from([FGSM, PGD]))
def test_rounded_attacks_keep_their_budget(model, batch, levels, attack):
    images = to_levels(batch[0][:4])
    attacked = run_attack(attack(levels / 255), studied(model, images), images, range(4)).images
    assert (attacked.int() - images).abs().max() == levels == grey_levels(levels / 255)
    noise = matched_noise(images, attacked, range(4))
    unclipped = (noise > 0) & (noise < 255)
    assert torch.equal(
        (noise.int() - images).abs()[unclipped], (attacked.int() - images).abs()[unclipped]
    )
    assert torch.equal(noise, attacked) == (levels == 0)


@pytest.mark.parametrize("attack", [FGSM(0.03), PGD(0.03), CarliniWagner(2, 40, 0.05)])
def test_an_image_does_not_depend_on_its_batch_mates(pixels, digits, attack):
    model, images = fitted(mlp, pixels, digits[1], 20).double(), to_levels(pixels[:6])
    together, alone = (
        run_attack(attack, studied(model, images), images, range(6)),
        run_attack(attack, studied(model, images[4:5]), images[4:5], [4]),
    )
    assert torch.equal(together.images[4], alone.images[0])


def test_a_saturated_output_is_reported(batch):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 10), nn.Tanh())
    nn.init.constant_(model[1].bias, 100)
    assert fgsm_outcomes(
        studied(model, batch[0]), batch[0], batch[1].numpy(), [0.1], loss="output"
    ).unmoved.all()


def test_bad_input_names_its_cause(model, batch):
    images, labels = batch
    for arguments, cause in (
        ((images * 255, labels, [0.1]), r"in \[0, 1\]"),
        ((images, labels + 10, [0.1]), "outputs 0 to 9"),
        ((images, labels[:3], [0.1]), "one label"),
        ((images, labels, [8]), "8/255"),
    ):
        with pytest.raises(InputError, match=cause):
            fgsm_accuracy(model, *arguments)
    with pytest.raises(InputError, match="one grey level"):
        grey_levels(0.001)
