"""Carlini-Wagner at its defaults, on images whose pixels are mostly black or white."""

import copy

import foolbox
import pytest
import torch
from support import fitted, mlp, studied

from bitexp.attacks.base import run_attack
from bitexp.attacks.carlini_wagner import CarliniWagner
from bitexp.data.scaling import to_levels


@pytest.fixture(scope="module")
def model(pixels, digits):
    return fitted(mlp, pixels[:3000], digits[1][:3000])


def distances(attacked, images):
    return (attacked - images).flatten(1).norm(dim=1)


@pytest.mark.parametrize("confidence", [1, 30])
def test_the_defaults_fool_digits(model, pixels, confidence):
    scaled, images = copy.deepcopy(model).requires_grad_(False), pixels[-40:]
    for parameter in scaled[-1].parameters():
        parameter *= confidence
    result = run_attack(CarliniWagner(), studied(scaled, to_levels(images)), to_levels(images), [])
    assert result.found.all()
    assert (scaled(result.images / 255).argmax(dim=1) != scaled(images).argmax(dim=1)).all()


def test_the_defaults_come_near_a_long_run_of_foolbox(model, pixels):
    images = pixels[-40:]
    attack = foolbox.attacks.L2CarliniWagnerAttack(3, 200, 0.1, initial_const=1, abort_early=False)
    theirs, _, fooled = attack(
        foolbox.PyTorchModel(model, (0, 1), "cpu"), images, model(images).argmax(1), epsilons=None
    )
    ours = (
        run_attack(CarliniWagner(), studied(model, to_levels(images)), to_levels(images), []).images
        / 255
    )
    assert fooled.all()
    assert distances(ours, images).median() < 1.25 * distances(theirs, images).median()


def test_only_an_image_that_resists_gets_longer_steps_whatever_its_batch(model, pixels):
    exact, images = copy.deepcopy(model).double(), to_levels(pixels[-20:])
    easy = run_attack(CarliniWagner(rounds=1), studied(exact, images), images, []).found
    assert easy.any() and not easy.all()
    together = run_attack(CarliniWagner(), studied(exact, images), images, []).images
    fixed_step = run_attack(
        CarliniWagner(step_growth=1), studied(exact, images[easy]), images[easy], []
    ).images
    assert torch.equal(together[easy], fixed_step)
    assert torch.equal(
        together[~easy],
        run_attack(CarliniWagner(), studied(exact, images[~easy]), images[~easy], []).images,
    )


def test_an_image_that_came_to_rest_gets_a_larger_constant_and_keeps_its_step(model, pixels):
    faint, images = copy.deepcopy(model).requires_grad_(False), to_levels(pixels[-10:] / 2 + 0.25)
    for parameter in faint[-1].parameters():
        parameter *= 0.003
    assert not run_attack(CarliniWagner(rounds=1), studied(faint, images), images, []).found.all()
    adapted = run_attack(CarliniWagner(), studied(faint, images), images, [])
    fixed_step = run_attack(CarliniWagner(step_growth=1), studied(faint, images), images, [])
    assert adapted.found.any() and torch.equal(adapted.images, fixed_step.images)
