"""One measure of one model, as a plain function.

All take ``model`` and ``images`` in the same ways. The model is an ``nn.Module``, which runs on its
own device and is left as it was, or a name, which brings its own preprocessing. The images are an
array, a tensor, a Dataset, a DataLoader, a Hugging Face data set, or a LightningDataModule, whose
validation data is used. They are streamed, in the order of their data set.

``mean`` and ``std`` say how the images were normalised. The model takes them as they are. 8-bit
images and pictures are scaled to [0, 1] and then normalised. ``images_at_once`` replaces the batch
size that is chosen from the model and the free memory.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from bitexp.analysis.labels import label_mismatch
from bitexp.attacks.robustness import Outcomes, attack_outcomes, checked_epsilons, fgsm_outcomes
from bitexp.bits.packed import Bits
from bitexp.errors import InputError
from bitexp.functions.streaming import Channels, streamed
from bitexp.modularity.hessian import mean_correlation
from bitexp.pipeline.image_stores import GrowingRows
from bitexp.settings.attacks import AttackSettings, SearchPrecision
from bitexp.settings.preprocessing import InputOptions


def extract_bits(
    model: nn.Module | str,
    images: Any,
    layers: str | int | Iterable[str | int] = "all",
    *,
    mean: Channels = None,
    std: Channels = None,
    images_at_once: int | None = None,
) -> dict[str, Bits]:
    """Layer name -> the packed bits of each image: whether the input of each gate is above zero.

    ``images`` is an array, a Dataset or a DataLoader of what the model takes, normalised by
    ``mean`` and ``std`` if those are given. ``layers`` takes positions, ranges, names, ``last`` or
    ``all``. Rows follow the data set's order, even if a loader shuffles it.
    """
    wanted = str(layers).split(",") if isinstance(layers, str | int) else layers
    options = InputOptions.parse({"mean": mean, "std": std, "images_at_once": images_at_once})
    with streamed(model, images, None, options, as_pixels=False, needs_order=True) as data:
        taps = data.subject.choose_taps(wanted)
        kept = {tap: GrowingRows() for tap in taps}
        for batch, _ in data.batches:
            for tap, bits in data.subject.read(batch, taps).bits.items():
                kept[tap].append(bits.packed)
    return {tap.name: Bits(rows.array(), tap.size, tap.layout) for tap, rows in kept.items()}


def fgsm_accuracy(
    model: nn.Module | str,
    images: Any,
    labels: Any = None,
    epsilons: Sequence[float] | None = None,
    *,
    loss: str = "cross_entropy",
    mean: Channels = None,
    std: Channels = None,
    images_at_once: int | None = None,
) -> np.ndarray:
    """The accuracy under FGSM at each epsilon, from one gradient.

    An image counts if it is right before and after. Epsilons are shares of the pixel range,
    whatever ``mean`` and ``std`` are. ``labels`` may be left out if the data has its own.
    ``loss="output"`` is the dropout paper's: minus the true class's output.
    """
    attack = partial(fgsm_outcomes, loss=loss)
    options = InputOptions.parse({"mean": mean, "std": std, "images_at_once": images_at_once})
    return _accuracy_under(attack, model, images, labels, epsilons, options)


def pgd_accuracy(
    model: nn.Module | str,
    images: Any,
    labels: Any = None,
    epsilons: Sequence[float] | None = None,
    *,
    seed: int = 0,
    search_precision: SearchPrecision = "auto",
    mean: Channels = None,
    std: Channels = None,
    images_at_once: int | None = None,
) -> np.ndarray:
    """The accuracy under ten steps of PGD at each epsilon. Masked gradients flatter it less.

    An image that any step fools counts as fooled at that epsilon and at every larger one. On a
    CPU with bfloat16, gradients are taken in that unless ``search_precision`` is ``float32``; the
    model itself judges every image. The other arguments are those of ``fgsm_accuracy``.
    """
    pgd = AttackSettings.parse({"search_precision": search_precision}).attack("pgd", 0)
    attack = partial(attack_outcomes, pgd, seed=seed)
    options = InputOptions.parse({"mean": mean, "std": std, "images_at_once": images_at_once})
    return _accuracy_under(attack, model, images, labels, epsilons, options)


def _accuracy_under(
    attack: Callable[..., Outcomes],
    model: Any,
    images: Any,
    labels: Any,
    epsilons: Any,
    options: InputOptions,
) -> np.ndarray:
    if epsilons is None:
        raise InputError("give the attack's budgets, as in epsilons=[0, 8 / 255]")
    sizes, parts, truth = checked_epsilons(epsilons), [], []
    with streamed(model, images, labels, options, as_pixels=True) as data:
        for batch, targets in data.labelled():
            parts.append(attack(data.subject, batch, targets, sizes))
            truth.append(targets)
    outcomes = Outcomes.concatenate(parts)
    if reason := label_mismatch(np.concatenate(truth), outcomes.prediction):
        warnings.warn(reason, stacklevel=3)
    return outcomes.accuracies


def hessian_correlation(
    model: nn.Module | str,
    images: Any,
    labels: Any = None,
    *,
    mean: Channels = None,
    std: Channels = None,
    images_at_once: int | None = None,
) -> float:
    """H_c: the mean correlation between classes of the cross-entropy's exact Hessian diagonal.

    It uses exactly the images given, and covers the model's final fully connected stack. High
    means that the classes rely on the same weights.
    """
    options = InputOptions.parse({"mean": mean, "std": std, "images_at_once": images_at_once})
    inputs, truth = [], []
    with streamed(model, images, labels, options, as_pixels=False) as data:
        head = data.subject.head
        for batch, targets in data.labelled():
            inputs.append(data.subject.read(batch, [head.start]).units[head.start])
            truth.append(targets)
        values = np.concatenate(inputs) if inputs[1:] else inputs[0]
        return mean_correlation(head.correlations(values, np.concatenate(truth)))
