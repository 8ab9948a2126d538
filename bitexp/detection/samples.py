"""What a model makes of source images, and of their attacked and harmless versions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from bitexp.bits.packed import Bits


class Kind(IntEnum):
    """``NOISE`` is an attack's own perturbation with random signs."""

    CLEAN = 0
    ATTACKED = 1
    NOISE = 2
    HARMLESS = 3


class Version(NamedTuple):
    """A kind of image, with the name of its attack or of its harmless change."""

    kind: Kind
    name: str = ""

    def __str__(self) -> str:
        if self.kind == Kind.NOISE:
            return f"noise twin of {self.name}"
        return self.name or "clean"


CLEAN = Version(Kind.CLEAN)


@dataclass(frozen=True)
class Samples:
    """Arrays by name, each with a row for each image.

    There are always ``latent``, ``prediction``, ``confidence``, ``margin`` and ``distance`` (L2
    from the clean image). In a detection, ``sources``, ``kinds`` and ``versions`` say what each
    row is. A layer's packed ``bits`` and the stability features are there if they were read.
    """

    values: dict[str, np.ndarray]
    bit_count: int = 0

    @classmethod
    def concatenate(cls, parts: Sequence["Samples"]) -> "Samples":
        """The rows of all the parts, which are emptied so that nothing is held twice."""
        names = list(parts[0].values)
        values = {name: np.concatenate([part.values.pop(name) for part in parts]) for name in names}
        return cls(values, parts[0].bit_count)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.values[name]

    def take(self, rows: np.ndarray) -> "Samples":
        """Some of the images."""
        return replace(self, values={name: array[rows] for name, array in self.values.items()})

    @property
    def bits(self) -> Bits:
        """The layer's bits."""
        return Bits(self["bits"], self.bit_count)

    @property
    def truth(self) -> np.ndarray:
        """Whether each image is attacked."""
        return self["kinds"] == Kind.ATTACKED
