"""Images with their classes and their sides of the split, wherever they came from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitexp.data.framing import Framing
from bitexp.data.held import HeldPicture
from bitexp.data.pictures import Picture, load_batch
from bitexp.data.scaling import unit_range
from bitexp.data.splits import hold_out
from bitexp.errors import InputError, listing
from bitexp.store import digest

AnyPicture = Picture | HeldPicture
# The one class of images that come with none.
UNLABELLED = "images"


@dataclass(frozen=True, slots=True)
class Source:
    """An image with its class, its side of the split, and the name that tables show for it."""

    picture: AnyPicture
    label: str
    is_test: bool
    name: str


def split_sources(
    pictures: Sequence[AnyPicture],
    labels: Sequence[str],
    names: Sequence[str],
    is_test: Sequence[bool] | None,
    *,
    seed: int,
    drop_duplicates: bool,
) -> tuple[list[Source], list[str]]:
    """The sources, and notes on any that were left out. Without ``is_test``, the seed splits."""
    if is_test is None:
        is_test = hold_out(labels, [picture.digest for picture in pictures], seed).tolist()
    sources = list(map(Source, pictures, labels, is_test, names))
    tested = {s.picture.digest: s.picture.path for s in sources if s.is_test}
    twins = [s.picture for s in sources if not s.is_test and s.picture.digest in tested]
    if twins and not drop_duplicates:
        raise InputError(
            "the same file is on both sides of the split: "
            f"{listing(f'{p.path} = {tested[p.digest]}' for p in twins)}; "
            "remove one, or pass --drop-duplicates true"
        )
    notes = [f"Left out {len(twins)} training files that are also test files."] if twins else []
    return [s for s in sources if s.is_test or s.picture.digest not in tested], notes


def for_validation(sources: list[Source], seed: int) -> list[Source]:
    """The training side alone, a fifth of it standing in for the test side."""
    training = [source for source in sources if not source.is_test]
    labels, digests = [s.label for s in training], [s.picture.digest for s in training]
    held = hold_out(labels, digests, seed, "validation")
    return [replace(s, is_test=bool(h)) for s, h in zip(training, held, strict=True)]


def digest_sources(sources: Sequence[Source]) -> str:
    """A digest of the images' content, classes, sides and names."""
    return digest([(s.picture.digest, s.label, s.is_test, s.name) for s in sources])


def pictures_of(sources: Sequence[Source]) -> list[AnyPicture]:
    """The sources' images."""
    return [source.picture for source in sources]


def in_eight_bits(picture: AnyPicture) -> AnyPicture:
    """The image as grey levels, which a file is already."""
    return picture.in_eight_bits() if isinstance(picture, HeldPicture) else picture


def load_pixels(pictures: Sequence[Any], framing: Framing | None) -> Tensor:
    """A batch of grey levels or, if any image needs them, of floats in [0, 1]."""
    if framing and all(isinstance(picture, Picture) for picture in pictures):
        return load_batch(pictures, framing)
    images = [
        load_batch([each], framing)[0].numpy()
        if framing and isinstance(each, Picture)
        else each.values(framing)
        for each in pictures
    ]
    if len({image.dtype for image in images}) > 1:
        return torch.stack([unit_range(torch.from_numpy(image)).float() for image in images])
    return torch.from_numpy(np.stack(images))
