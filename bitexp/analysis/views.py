"""What a model makes of a set of source images and of their attacked twins."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from bitexp.bits.packed import Bits


@dataclass(frozen=True)
class View:
    """One version of each source image. ``distance`` is its L2 from the clean one."""

    bits: Bits
    latent: np.ndarray
    prediction: np.ndarray
    confidence: np.ndarray
    distance: np.ndarray


@dataclass(frozen=True)
class Twins:
    """One attack's images and their noise controls. ``tried`` is false where none was supplied."""

    attacked: View
    noise: View
    tried: np.ndarray

    def fooled(self, clean: View) -> np.ndarray:
        """Whether each twin differs from its source and gets another prediction."""
        return (self.attacked.distance > 0) & (self.attacked.prediction != clean.prediction)

    def kept(self, clean: View, pairs: str) -> np.ndarray:
        """Whether each pair is used, under the setting ``pairs``."""
        return self.fooled(clean) if pairs == "fooled" else self.attacked.distance > 0


class Samples:
    """Chosen rows of several views, stacked. Each part is a view, a row mask and a kind."""

    CLEAN, ATTACKED, NOISE = range(3)
    KINDS: Final = ("clean", "attacked", "noise")

    def __init__(self, parts: Sequence[tuple[View, np.ndarray, int]]) -> None:
        self.bits = Bits.concatenate([view.bits[rows] for view, rows, _ in parts])
        self.latent = np.concatenate([view.latent[rows] for view, rows, _ in parts])
        self.confidence = np.concatenate([view.confidence[rows] for view, rows, _ in parts])
        self.sources = np.concatenate([np.flatnonzero(rows) for _, rows, _ in parts])
        self.kinds = np.concatenate([np.full(rows.sum(), kind) for _, rows, kind in parts])
        self.truth = self.kinds == self.ATTACKED

    @classmethod
    def paired(
        cls, clean: View, attacks: Sequence[Twins], side: np.ndarray, pairs: str, *, noise: bool
    ) -> "Samples":
        """One side's kept pairs, each clean image once, and their noise twins if asked."""
        kept = [(twins, twins.kept(clean, pairs) & side) for twins in attacks]
        return cls(
            [
                (clean, np.any([rows for _, rows in kept], axis=0), cls.CLEAN),
                *((twins.attacked, rows, cls.ATTACKED) for twins, rows in kept),
                *((twins.noise, rows, cls.NOISE) for twins, rows in kept if noise),
            ]
        )
