"""Naming and reading the cache's entries for each image's bits and attacked twins."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bitexp.analysis.views import View
from bitexp.attacks.base import Attack
from bitexp.bits.packed import Bits, row_bytes
from bitexp.data.framing import Framing
from bitexp.data.pictures import Picture
from bitexp.models.classifier import ModelSpec
from bitexp.models.taps import Tap
from bitexp.store import Store, make_key


@dataclass(frozen=True)
class Variant:
    """A version of the source images: clean, attacked, supplied, or the noise twin of either."""

    attack: Attack | None = None
    supplied: dict[str, Picture] | None = field(default=None, hash=False)
    noise: bool = False

    def covers(self, picture: Picture) -> bool:
        return self.supplied is None or picture.digest in self.supplied

    def narrowed(self, pictures: Sequence[Picture]) -> "Variant":
        """The same variant with only what a job on these pictures needs."""
        if self.supplied is None:
            return self
        return replace(self, supplied={p.digest: self.supplied[p.digest] for p in pictures})


CLEAN = Variant()


@dataclass(frozen=True)
class Reader:
    """A model as it reads images. It names the store's entries for them."""

    spec: ModelSpec
    model_digest: str
    framing: Framing
    precision: str
    seed: int

    def attack_key(self, picture: Picture, attack: Attack) -> str:
        return make_key(
            "attack", self.model_digest, repr(self.framing), picture.digest, repr(attack), self.seed
        )

    def key(self, picture: Picture, variant: Variant, tap: Tap | None) -> str:
        """The entry of a tap's bits or, without a tap, of the latent embedding and prediction."""
        origin: list = [picture.digest]
        if variant.attack:
            origin.append(self.attack_key(picture, variant.attack))
        if variant.supplied is not None:
            origin.append(variant.supplied[picture.digest].digest)
        if variant.noise:
            origin.append(self.seed)
        reader = self.model_digest, repr(self.framing), self.precision
        return make_key("features", reader, origin, tap and tap.address)

    def lacks(
        self, store: Store, picture: Picture, variant: Variant, taps: Sequence[Tap | None]
    ) -> bool:
        return variant.covers(picture) and any(
            self.key(picture, variant, t) not in store for t in taps
        )

    def bits(self, store: Store, pictures: Sequence[Picture], variant: Variant, tap: Tap) -> Bits:
        bits = Bits.zeros(len(pictures), tap.size)
        for row, picture in zip(bits.packed, pictures, strict=True):
            row[:] = self._entry(store, picture, variant, tap)["bits"]
        return bits

    def view(self, store: Store, pictures: Sequence[Picture], variant: Variant, tap: Tap) -> View:
        entries = [self._entry(store, picture, variant, None) for picture in pictures]
        fields = {name: np.concatenate([entry[name] for entry in entries]) for name in entries[0]}
        return View(self.bits(store, pictures, variant, tap), **fields)

    def _entry(self, store: Store, picture: Picture, variant: Variant, tap: Tap | None) -> dict:
        # An image without a supplied twin stands in for it, and so counts as unchanged.
        return store.get(self.key(picture, variant if variant.covers(picture) else CLEAN, tap))[0]

    def disk_bytes(self, variant: Variant, taps: Sequence[Tap | None]) -> int:
        """About what one image's entries take, in blocks of 4 kB."""
        pixels = (
            self.framing.height * self.framing.width * self.framing.channels
            if variant.attack and not variant.noise
            else 0
        )
        return pixels + sum(4096 + (row_bytes(tap.size) if tap else 8192) for tap in taps)
