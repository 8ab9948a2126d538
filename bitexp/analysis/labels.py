"""Which of a model's outputs each class is, and whether its predictions bear that out."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from bitexp.data.imagenet import synsets, tidy_name, wnid_of
from bitexp.errors import InputError, NotApplicableError, listing

_IMAGENET_CLASSES = 1000
# Labels are taken to be in another order if renaming the outputs would gain this much accuracy.
_GAIN_FROM_RENAMING = 0.3
_FEWEST_IMAGES_A_CLASS = 3


def output_positions(
    classes: Sequence[str],
    outputs: int,
    *,
    numbers: Mapping[str, int],
    given: Sequence[str] | None = None,
    published: Sequence[str] | None = None,
) -> dict[str, int]:
    """Class -> its position among the outputs.

    The user's ``given`` names of the outputs decide. Else the model's ``published`` ones do, then
    ImageNet's for a model of 1,000 outputs, and then the labels' own ``numbers``.
    """
    if given:
        if len(set(given)) != outputs or len(given) != outputs:
            raise InputError(f"class_names must name each of the model's {outputs} outputs once")
        if strangers := [name for name in classes if name not in given]:
            raise InputError(f"these labels are not in class_names: {listing(strangers)}")
        return {name: given.index(name) for name in classes}
    are_numbers = all(name.lstrip("-").isdigit() for name in classes)
    if not are_numbers and (named := _by_name(classes, outputs, published or [])):
        return named
    positions = {name: numbers[name] for name in classes if name in numbers}
    if len(positions) < len(classes):
        raise NotApplicableError(
            "the labels are text; set class_names to the classes in the order of the outputs"
        )
    least, most = min(positions.values()), max(positions.values())
    if least < 0 or most >= outputs:
        raise NotApplicableError(
            f"labels run from {least} to {most}, but the model has outputs 0 to {outputs - 1}"
        )
    return positions


def _by_name(classes: Sequence[str], outputs: int, published: Sequence[str]) -> dict[str, int]:
    own = {tidy_name(name).casefold(): index for index, name in enumerate(published)}
    if all(tidy_name(name).casefold() in own for name in classes):
        return {name: own[tidy_name(name).casefold()] for name in classes}
    if outputs == _IMAGENET_CLASSES and all(map(wnid_of, classes)):
        indices = {wnid: index for index, wnid in enumerate(synsets())}
        return {name: indices[wnid_of(name)] for name in classes}
    return {}


def label_mismatch(labels: np.ndarray, predictions: np.ndarray) -> str | None:
    """The reason, if the model sorts the images well but under other numbers than the labels'."""
    if np.mean(labels == predictions) > 1 - _GAIN_FROM_RENAMING:
        return None
    classes, members = np.unique(labels, return_inverse=True)
    chosen, picks = np.unique(predictions, return_inverse=True)
    if len(classes) < 2 or len(labels) < _FEWEST_IMAGES_A_CLASS * len(classes):
        return None
    table = np.zeros((len(classes), len(chosen)))
    np.add.at(table, (members, picks), 1)
    shares = table / table.sum(axis=1, keepdims=True)
    rows, columns = linear_sum_assignment(shares, maximize=True)
    renamed = shares[rows, columns].sum() / len(classes)
    as_they_are = shares[classes[:, None] == chosen].sum() / len(classes)
    # The best of many orders does well by luck alone, so it takes four standard errors.
    beyond_chance = 1 / len(classes) + 2 / np.sqrt(len(labels))
    if renamed < max(as_they_are + _GAIN_FROM_RENAMING, 0.5, beyond_chance):
        return None
    moved = zip(rows, columns, strict=True)
    row, column = max(moved, key=lambda p: (classes[p[0]] != chosen[p[1]], shares[p]))
    return (
        f"the labels are not in the order of the model's outputs: label {classes[row]} mostly gets "
        f"output {chosen[column]}, and the balanced accuracy of {as_they_are:.2f} would be "
        f"{renamed:.2f} in another order; renumber the labels to match"
    )


def doubts(labels: np.ndarray, predictions: np.ndarray) -> list[str]:
    """Notes on a model that does no better than guessing."""
    classes, counts = np.unique(labels, return_counts=True)
    if len(classes) < 2:
        return []
    if (predictions == predictions[0]).all():
        return [f"The model gives output {predictions[0]} for every image: it has collapsed."]
    recalls = [np.mean(predictions[labels == label] == label) for label in classes]
    if np.mean(recalls) > 1 / len(classes) or counts.sum() < 2 * len(classes):
        return []
    return [
        "The model's accuracy is no better than chance: it is untrained, or its classes or its "
        "preprocessing are not those of these images, or it has no head."
    ]
