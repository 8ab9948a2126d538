"""The versions of an image that a model is shown."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bitexp.attacks.base import Attack
from bitexp.data.labelled import AnyPicture
from bitexp.data.pictures import Picture


@dataclass(frozen=True)
class Variant:
    """Clean, attacked, ``supplied`` by the original's digest, or with a harmless ``change``.

    With ``noise``, it is the noise twin of an attacked or supplied one.
    """

    attack: Attack | None = None
    supplied: dict[str, Picture] | None = field(default=None, hash=False)
    noise: bool = False
    change: str | None = None

    def covers(self, picture: AnyPicture) -> bool:
        """Whether the image has this version. Only supplied ones can be missing."""
        return self.supplied is None or picture.digest in self.supplied

    def row(self, picture: AnyPicture) -> str:
        """The name of the image's results in a store."""
        twin = "" if self.supplied is None else self.supplied[picture.digest].digest
        return picture.digest + twin

    def parts(self, seed: int) -> dict[str, Any]:
        """What decides its pixels besides the image, for a key."""
        return {
            "attack": self.attack and self.attack.parts(),
            "noise": self.noise,
            "change": self.change,
            "seed": seed if self.attack or self.noise or self.change else None,
        }

    def with_noise_twin(self) -> tuple["Variant", "Variant"]:
        """This variant and its control."""
        return self, replace(self, noise=True)

    def narrowed(self, pictures: Sequence[AnyPicture]) -> "Variant":
        """The same variant with only what a job on these pictures needs."""
        if self.supplied is None:
            return self
        twins = {p.digest: self.supplied[p.digest] for p in pictures if self.covers(p)}
        return replace(self, supplied=twins)


CLEAN = Variant()
