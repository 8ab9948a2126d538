import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn.metrics import roc_auc_score
from support import studied
from torch import nn

from bitexp.attacks.base import run_attack
from bitexp.attacks.linf import FGSM, PGD
from bitexp.data.scaling import to_levels
from bitexp.errors import InputError
from bitexp.models.subject import Subject
from bitexp.stability import discriminant, flips
from bitexp.stability.adaptive import attack_detector
from bitexp.stability.changes import COPIES, HARMLESS, Copies
from bitexp.stability.detector import StabilityDetector
from bitexp.stability.filters import blurred, denoised
from bitexp.stability.flips import read_stability
from bitexp.stability.jpeg import compressed, smoothly_compressed

EPSILON = 24 / 255


def pictures(count, channels, height=20, width=27):
    noise = torch.rand(count, channels, height, width, generator=torch.Generator().manual_seed(0))
    return (blurred(noise - 0.5, 1.0) * 500 + 128).clamp(0, 255).to(torch.uint8)


def rows_of(rows, which):
    return {name: values[which] for name, values in rows.items()}


class Tokens(nn.Module):
    """Has a gate with channels first, and one with channels last."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.patches, self.mix, self.head = nn.Conv2d(3, 6, 4, 4), nn.Linear(6, 9), nn.Linear(9, 5)

    def gate_inputs(self, x):
        first = self.patches(x).flatten(2).transpose(1, 2)
        return first, self.mix(nn.functional.gelu(first))

    def forward(self, x):
        tokens = nn.functional.gelu(self.patches(x)).flatten(2).transpose(1, 2)
        return self.head(nn.functional.gelu(self.mix(tokens)).mean(dim=1))


@pytest.fixture(scope="module")
def study(cnn, pixels):
    """Features of 300 digits, clean, noisy and attacked, of which the first 200 are for fitting."""
    subject, clean = studied(cnn, pixels[:3]), to_levels(pixels[3000:3300])
    seeds = range(len(clean))
    variants = {-1: clean, -2: HARMLESS["noise"](clean, seeds)}
    for number, attack in enumerate([FGSM(EPSILON), PGD(EPSILON, steps=4)]):
        variants[number] = run_attack(attack, subject, clean, seeds).images
    rows, _ = read_stability(subject, torch.cat([*variants.values()]), subject.taps, floats=True)
    attack_of, sources = np.repeat([*variants], len(clean)), np.tile(seeds, len(variants))
    return subject, clean, rows, attack_of, sources


def fitted_on(study, which, form="bits"):
    *_, rows, attack_of, sources = study
    return StabilityDetector.fit(rows_of(rows, which), attack_of[which], sources[which], form=form)


@pytest.mark.parametrize("sigma", [0.4, 1.2, 9.0])
def test_blur_is_scipys(sigma):
    levels = pictures(2, 3).float()
    expected = gaussian_filter(levels.numpy(), sigma, mode="nearest", truncate=3, axes=(2, 3))
    np.testing.assert_allclose(blurred(levels, sigma), expected, atol=1e-3)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_denoiser_removes_faint_noise_and_keeps_an_edge(channels):
    edge = torch.full((1, channels, 32, 32), 60.0)
    edge[..., 16:] = 200
    noise = 2 * torch.randn(edge.shape, generator=torch.Generator().manual_seed(0))
    error = denoised(edge + noise, 3) - edge
    assert error[..., :8].std() < 0.5 * noise.std()
    assert error[..., 15:17].abs().mean() < 0.02 * 140


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_is_pillows_and_its_stand_in_is_near_it(channels):
    levels = pictures(1, channels).float().requires_grad_()
    file, picture = io.BytesIO(), levels.detach()[0].byte().permute(1, 2, 0).squeeze().numpy()
    Image.fromarray(picture).save(file, "JPEG", quality=60)
    exact = compressed(levels, 60)
    np.testing.assert_array_equal(exact.detach()[0].permute(1, 2, 0).squeeze(), Image.open(file))
    assert (smoothly_compressed(levels, 60) - exact).norm() < 0.9 * (levels - exact).norm()
    assert torch.autograd.grad(exact.sum(), levels)[0].mean() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_change_follows_from_its_image_and_seed(name, channels):
    images = pictures(1, channels).repeat(12, 1, 1, 1)
    changed = HARMLESS[name](images, range(12))
    assert changed.dtype == torch.uint8 and changed.shape == images.shape
    assert torch.equal(HARMLESS[name](images[:1], [7])[0], changed[7])
    sizes = (changed.float() - images).abs().flatten(1)
    assert sizes.mean(dim=1).max() > 1.2 * sizes.mean(dim=1).min() > 0
    assert name != "noise" or sizes.max() <= 8


@pytest.mark.parametrize("form", ["bits", "floats"])
def test_features_are_what_their_definitions_say(form):
    model, images = Tokens().eval(), pictures(3, 3)
    subject = studied(model, images / 255)
    rows, _ = read_stability(subject, images, subject.taps, floats=True)
    state = (lambda x: (x > 0).double()) if form == "bits" else (lambda x: x.relu().double())
    flips, drift, squeezing = [], [], []
    with torch.no_grad():
        own, logits = model.gate_inputs(images / 255), model(images / 255)
        for copy in COPIES.of(images.float()):
            squeezing.append((model(copy / 255).softmax(1) - logits.softmax(1)).abs().sum(1))
            for before, after in zip(own, model.gate_inputs(copy / 255), strict=True):
                change = state(before) - state(after)
                flips.append(change.abs().mean(dim=(1, 2))[:, None] + 1e-5)
                drift.append(change.mean(dim=1) / flips[-1])
    np.testing.assert_allclose(rows[f"{form}_flips"], torch.cat(flips, 1).log(), atol=1e-3)
    np.testing.assert_allclose(rows[f"{form}_drift"], torch.cat(drift, 1), atol=5e-3, rtol=2e-3)
    np.testing.assert_allclose(rows["squeezing"], torch.stack(squeezing).amax(0), atol=1e-6)
    np.testing.assert_allclose(rows["margin"], -logits.topk(2).values.diff()[:, 0], atol=1e-6)
    np.testing.assert_array_equal(rows["prediction"], logits.argmax(1))


def test_half_precision_bits_are_signs():
    values = torch.tensor([-2, -1e-30, -0.0, 0, 1e-30, 3], dtype=torch.bfloat16)
    assert flips.as_bits(values).tolist() == [False] * 4 + [True] * 2


def test_wide_layers_share_the_channels_that_narrow_ones_leave(study, monkeypatch):
    subject, clean, *_ = study
    monkeypatch.setattr(flips, "MOST_CHANNELS", 60)
    rows, _ = read_stability(subject, clean[:2], subject.taps)
    assert rows["bits_drift"].shape == (2, 2 * (8 + 16 + 18 + 18))


def test_a_row_does_not_depend_on_its_batch_mates(study):
    subject, clean, rows, *_ = study
    alone, _ = read_stability(subject, clean[5:6], subject.taps, floats=True)
    for name, values in alone.items():
        np.testing.assert_allclose(values[0], rows[name][5], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("site", ["fc1", "conv1"])
def test_other_places_are_read_as_usual_and_change_no_feature(cnn, pixels, site):
    subject, images = Subject(cnn, pixels[:3]), to_levels(pixels[:4])
    tap, site = subject.taps[1], subject.choose_site(site)
    rows, reading = read_stability(subject, images, subject.taps, also=[tap, site])
    expected = subject.read(images, [tap, site], logits=True)
    np.testing.assert_array_equal(reading.bits[tap], expected.bits[tap])
    np.testing.assert_array_equal(reading.units[site], expected.units[site])
    np.testing.assert_allclose(reading.logits, expected.logits, atol=1e-4)
    np.testing.assert_equal(rows, read_stability(subject, images, subject.taps)[0])


def test_discriminants_are_fishers_and_hold_out_each_fold():
    random = np.random.default_rng(0)
    classes, folds = np.arange(90) % 2, np.arange(90) % 3
    rows = (random.normal(size=(90, 40)) @ random.normal(size=(40, 40))).astype(np.float16)
    *_, held_out = discriminant.fit_discriminants(rows, torch.tensor(classes), torch.tensor(folds))
    spread = rows.astype(float).std(axis=0, ddof=1)
    scaled, seen = rows / (spread + 0.1 * spread.mean()), folds != 0
    means = np.stack([scaled[classes == each].mean(axis=0) for each in (0, 1)])
    within = (scaled - means[classes])[seen]
    benign, attacked = (scaled[seen & (classes == each)].mean(axis=0) for each in (0, 1))
    covariance = within.T @ within / len(within) + discriminant.SHRINKAGE * np.eye(40)
    direction = np.linalg.solve(covariance, attacked - benign)
    expected = (scaled[~seen] - benign) @ direction / np.linalg.norm(direction)
    np.testing.assert_allclose(held_out[~seen, 0], expected, atol=1e-3)


def test_bits_find_attacks_on_unseen_images_better_than_outputs_do(study):
    *_, rows, attack_of, sources = study
    unseen, areas = sources >= 200, {}
    for form in ("bits", "floats", "outputs"):
        scores = fitted_on(study, ~unseen, form).scores(rows_of(rows, unseen))
        assert scores.dtype == np.float64 and len(set(scores)) == len(scores)
        areas[form] = roc_auc_score(attack_of[unseen] >= 0, scores)
    assert min(areas["bits"], areas["floats"]) > max(0.97, areas["outputs"])


@pytest.mark.parametrize("attacked_sources", [1, 10])
def test_ten_sources_and_one_attack_are_enough(study, attacked_sources):
    *_, rows, attack_of, sources = study
    few = (attack_of == -1) & (sources < 10) | (attack_of == 1) & (sources < attacked_sources)
    scores = fitted_on(study, few).scores(rows)
    assert np.isfinite(scores).all()
    is_judged = np.isin(attack_of, (-1, 1))
    assert attacked_sources == 1 or roc_auc_score(attack_of[is_judged], scores[is_judged]) > 0.9


def test_a_model_without_gates_has_the_outputs_form_alone(study):
    subject, clean, *_ = study
    rows, _ = read_stability(subject, clean[:20], [])
    assert set(rows) == {"prediction", "margin", "squeezing", "logit_shifts"}
    labels = np.arange(20) % 2 - 1, np.arange(20)
    assert StabilityDetector.fit(rows, *labels, form="outputs").scores(rows).shape == (20,)
    with pytest.raises(InputError, match="hold no bits"):
        StabilityDetector.fit(rows, *labels)


@pytest.mark.parametrize("form", ["bits", "outputs"])
def test_a_saved_detector_keeps_its_scores_and_its_copies(study, form):
    *_, rows, attack_of, sources = study
    copies = Copies(jpeg_quality=33, noise=1.5)
    detector = StabilityDetector.fit(rows, attack_of, sources, form=form, copies=copies)
    np.savez("detector.npz", **detector.to_arrays())
    with np.load("detector.npz", allow_pickle=False) as arrays:
        loaded = StabilityDetector.from_arrays(arrays)
        with pytest.raises(InputError, match="format"):
            StabilityDetector.from_arrays({**arrays, "format": np.array(99)})
    assert (loaded.form, loaded.copies) == (form, copies)
    np.testing.assert_allclose(loaded.scores(rows), detector.scores(rows), atol=1e-9)


def test_bad_input_is_named(study):
    subject, clean, _, attack_of, sources = study
    with pytest.raises(InputError, match="8-bit"):
        read_stability(subject, clean / 255, subject.taps)
    with pytest.raises(InputError, match="clean and attacked"):
        fitted_on(study, attack_of < 0)
    with pytest.raises(InputError, match="two source"):
        fitted_on(study, sources == 0)
    with pytest.raises(InputError, match="other layers"):
        fitted_on(study, sources < 10).scores(read_stability(subject, clean, subject.taps[:1])[0])


@pytest.mark.parametrize("form", ["bits", "floats", "outputs"])
def test_knowing_the_detector_beats_it_more_often_than_pgd_does(study, form):
    subject, clean, rows, attack_of, sources = study
    detector, images, seeds = fitted_on(study, sources < 200, form), clean[200:232], range(32)
    threshold = np.quantile(detector.scores(rows)[attack_of == -1], 0.95)
    labels, budget = rows["prediction"][200:232], 48

    def wins(attacked):
        found, _ = read_stability(subject, attacked, subject.taps, floats=True)
        is_fooled = found["prediction"] != labels
        return is_fooled, (is_fooled & (detector.scores(found) < threshold)).sum()

    with torch.inference_mode():
        attacked = attack_detector(
            subject, detector, threshold, subject.taps, images, seeds, epsilon=budget / 255
        )
    is_fooled, adaptive_wins = wins(attacked)
    assert (attacked.short() - images).abs().max() <= budget
    assert torch.equal(attacked[~is_fooled], images[~is_fooled])
    assert adaptive_wins > wins(run_attack(PGD(budget / 255), subject, images, seeds).images)[1]
    assert adaptive_wins >= len(images) / 3
