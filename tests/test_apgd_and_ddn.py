import foolbox
import numpy as np
import pytest
import torch
from art.attacks.evasion import AutoProjectedGradientDescent
from art.estimators.classification import PyTorchClassifier
from support import fitted, mlp, studied
from torch import nn

from bitexp.attacks.apgd import APGD, checkpoints
from bitexp.attacks.base import l2_norms, log_odds_against, run_attack
from bitexp.attacks.ddn import DDN
from bitexp.data.randomness import own_randomness
from bitexp.data.scaling import to_levels


@pytest.fixture(scope="module")
def models(pixels, digits):
    images, labels = pixels[:3000], torch.from_numpy(digits[1][:3000])
    plain, hardened = fitted(mlp, images, labels), fitted(mlp, images, labels)
    optimiser = torch.optim.Adam(hardened.parameters(), 0.004)
    for rows in torch.randint(3000, (150, 64)):
        batch = images[rows].requires_grad_()
        nn.functional.cross_entropy(hardened(batch), labels[rows]).backward()
        optimiser.zero_grad()
        attacked = (batch + 0.1 * batch.grad.sign()).clamp(0, 1).detach()
        nn.functional.cross_entropy(hardened(attacked), labels[rows]).backward()
        optimiser.step()
    return {"plain": plain, "hardened": hardened}


def last_layer(scale):
    layer = nn.Linear(10, 10, bias=False)
    layer.load_state_dict({"weight": scale * torch.eye(10)})
    return layer


@pytest.mark.parametrize(("name", "epsilon"), [("plain", 0.05), ("hardened", 0.1)])
def test_apgd_is_within_a_point_of_the_adversarial_robustness_toolbox(
    models, pixels, digits, name, epsilon
):
    model, images, labels = models[name], pixels[-300:], torch.from_numpy(digits[1][-300:])
    classifier = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), (1, 28, 28), 10, clip_values=(0, 1), device_type="cpu"
    )
    reference = AutoProjectedGradientDescent(
        classifier, np.inf, epsilon, 2 * epsilon, 20, False, 1, 300, "cross_entropy", False
    )
    with own_randomness():
        theirs = torch.from_numpy(reference.generate(images.numpy(), labels.numpy()))
    expected = (model(theirs).argmax(dim=1) == labels).float().mean().item()
    for steps in (10, 20):
        ours = APGD(epsilon, steps).perturb(studied(model, images), images, labels, range(300))
        accuracy = (model(ours).argmax(dim=1) == labels).float().mean().item()
        assert 0.1 < accuracy < 0.7 and accuracy == pytest.approx(expected, abs=0.0101)
        assert (ours - images).abs().max() <= epsilon + 1e-6 and 0 <= ours.min() <= ours.max() <= 1


def test_apgd_reviews_its_step_when_the_paper_does():
    assert list(checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]
    assert checkpoints(10) == {3: 3, 5: 2, 6: 1, 7: 1, 8: 1, 9: 1}
    assert checkpoints(1) == {}


@pytest.mark.parametrize("steps", [1, 2, 10])
def test_apgd_returns_its_best_point_and_stopping_early_changes_no_verdict(models, pixels, steps):
    model, images, attack = models["hardened"], pixels[-60:], APGD(0.1, steps)
    labels, subject, seen = model(images).argmax(dim=1), studied(model, images), []
    with model.register_forward_hook(lambda _, __, logits: seen.append(logits.detach())):
        logits = model(attack.perturb(subject, images, labels, range(60)))
    losses = torch.stack([log_odds_against(each, labels) for each in seen[:-1]])
    fools = torch.stack(seen[:-1]).argmax(dim=2) != labels
    best = losses.where(fools | ~fools.any(dim=0), -torch.inf).amax(dim=0)
    assert len(losses) == steps + 1 and 0 < fools.any(dim=0).sum() < 60
    torch.testing.assert_close(log_odds_against(logits, labels), best)
    standing = attack.withstanding(subject, images, labels, range(60))
    assert standing.tolist() == np.flatnonzero(~fools.any(dim=0)).tolist()


@pytest.mark.parametrize("name", ["plain", "hardened"])
def test_ddn_at_its_defaults_matches_a_hundred_steps_of_foolbox(models, pixels, name):
    model, images = models[name], pixels[-40:]
    labels = model(images).argmax(dim=1)
    theirs, _, fooled = foolbox.attacks.DDNAttack(steps=100)(
        foolbox.PyTorchModel(model, (0, 1), "cpu"), images, labels, epsilons=None
    )
    result = run_attack(DDN(), studied(model, images), to_levels(images), range(40))
    assert result.found.all() and (model(result.images / 255).argmax(dim=1) != labels).all()
    ours, expected = (l2_norms(x - images)[fooled].median() for x in (result.images / 255, theirs))
    assert ours.item() == pytest.approx(expected.item(), rel=0.05)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_ddn_fools_a_confident_network(models, pixels, precision):
    images = to_levels(pixels[-20:])
    subject = studied(nn.Sequential(models["hardened"], last_layer(1000)), images)
    assert run_attack(DDN(), subject.placed("cpu", precision), images, range(20)).found.all()


def test_ddn_finds_a_boundary_that_is_far_less_than_a_grey_level_a_pixel_away():
    torch.manual_seed(0)
    images, layer = torch.full((1, 3, 64, 64), 128 / 255), nn.Linear(3 * 64 * 64, 1)
    layer.bias.data += 0.3 * layer.weight.norm() - layer(images.flatten()).detach()
    subject = studied(nn.Sequential(nn.Flatten(), layer), images.repeat(2, 1, 1, 1))
    moved = DDN().perturb(subject, images, None, [0])
    # The best 8-bit image moves the pixels of greatest weight by one level each.
    gains = layer.weight.abs().flatten().sort(descending=True).values.cumsum(0) / 255
    least = (gains < 0.3 * layer.weight.norm()).sum().sqrt() / 255
    assert l2_norms(moved - images).item() == pytest.approx(least.item(), rel=0.03)


def test_ddn_gives_nan_where_nothing_fools_and_leaves_a_wrong_image_alone(models, pixels):
    images = pixels[-2:]
    constant = studied(nn.Sequential(models["plain"], last_layer(0)), images)
    moved = DDN(120).perturb(constant, images, torch.tensor([0, 1]), [0, 1])
    assert moved[0].isnan().all() and torch.equal(moved[1], images[1])


@pytest.mark.parametrize("attack", [APGD(0.1), DDN()])
def test_an_image_does_not_depend_on_its_batch_mates(models, pixels, attack):
    # In double precision, the order of a batch's sums cannot tip a rounding.
    images = pixels[-8:].double()
    model = mlp().double()
    model.load_state_dict(models["hardened"].state_dict())
    subject = studied(model, images)
    together = attack.perturb(subject, images, None, range(8))
    torch.testing.assert_close(attack.perturb(subject, images[5:6], None, [5]), together[5:6])
