"""Load, attack, read and keep: the steps that every way in shares."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bitexp.attacks.base import Attack, BudgetedAttack, image_seeds, matched_noise, run_attack
from bitexp.attacks.robustness import Distances, Outcomes, attack_distances, attack_outcomes
from bitexp.bits.packed import Bits
from bitexp.data.framing import Framing
from bitexp.data.labelled import AnyPicture, load_pixels
from bitexp.models.layers import Site, Tap
from bitexp.models.subject import Subject
from bitexp.pipeline.image_stores import Column, ImageStore
from bitexp.pipeline.quantities import VERDICT, Quantity, read_quantities
from bitexp.pipeline.variants import CLEAN, Variant
from bitexp.stability.changes import HARMLESS
from bitexp.threads import prefetched, spans

Step = Callable[[], None]


def run_in_turn(steps: Iterable[Step], count: int, device: str) -> None:
    """The plainest loop."""
    for step in steps:
        step()


@dataclass(frozen=True)
class Pipeline:
    """Computes what the ``store`` lacks, and answers from it.

    ``model`` gives the subject in a precision. Variants are made and read in ``precision``, while
    robustness is always measured in float32. ``loop`` runs the steps of a pass, given their number
    and their device.
    """

    model: Callable[[str], Subject]
    store: ImageStore
    framing: Framing | None = None
    seed: int = 0
    precision: str = "float32"
    loop: Callable[[Iterable[Step], int, str], None] = run_in_turn

    @property
    def subject(self) -> Subject:
        """The model under study, in float32."""
        return self.model("float32")

    def _column(self, variant: Variant, quantity: Quantity) -> Column:
        parts = variant.parts(self.seed) | quantity.parts()
        return self.store.column("features", precision=self.precision, **parts)

    def lacking(
        self,
        pictures: Iterable[AnyPicture],
        *,
        wanted: Sequence[Quantity],
        variants: Sequence[Variant] = (CLEAN,),
    ) -> list[AnyPicture]:
        """The distinct pictures for which the store lacks some quantity of some variant."""
        columns = [
            (variant, self._column(variant, each)) for variant in variants for each in wanted
        ]
        return [
            picture
            for picture in {picture.digest: picture for picture in pictures}.values()
            if any(v.covers(picture) and v.row(picture) not in column for v, column in columns)
        ]

    def fill(
        self,
        pictures: Iterable[AnyPicture],
        *,
        wanted: Sequence[Quantity],
        variants: Sequence[Variant] = (CLEAN,),
    ) -> None:
        """Computes what is lacking. An image is loaded once, and one pass reads a variant."""
        missing = self.lacking(pictures, wanted=wanted, variants=variants)
        self._each_batch(missing, partial(self._fill_batch, variants, wanted))

    def _each_batch(
        self, pictures: list[AnyPicture], step: Callable[[list[AnyPicture], Tensor], None]
    ) -> None:
        if not pictures:
            return
        subject = self.subject
        groups = [pictures[span] for span in spans(len(pictures), subject.batch_size)]
        steps = prefetched(
            lambda group: partial(step, group, load_pixels(group, self.framing)), groups
        )
        with subject.in_use():
            self.loop(steps, len(groups), str(subject.device))

    def _fill_batch(
        self,
        variants: Sequence[Variant],
        wanted: Sequence[Quantity],
        pictures: list[AnyPicture],
        clean: Tensor,
    ) -> None:
        attacked: dict[Attack, Tensor] = {}
        for variant in variants:
            missing = self.lacking(pictures, wanted=wanted, variants=[variant])
            if not missing:
                continue
            images = clean
            if variant.attack:
                stored = variant.attack.stored_form
                if stored not in attacked:
                    attacked[stored] = self._attacked(stored, pictures, clean)
                images = variant.attack.derive(clean, attacked[stored])
            digests = {picture.digest for picture in missing}
            rows = [row for row, picture in enumerate(pictures) if picture.digest in digests]
            images, originals = images[rows], clean[rows]
            if variant.supplied is not None:
                images = load_pixels([variant.supplied[p.digest] for p in missing], self.framing)
            if variant.noise:
                images = matched_noise(
                    originals, images, image_seeds(originals, self.seed, "noise")
                )
            if variant.change:
                seeds = image_seeds(originals, self.seed, f"harmless {variant.change}")
                images = HARMLESS[variant.change](originals, seeds)
            found = read_quantities(self.model(self.precision), images, originals, wanted)
            for quantity, arrays in found.items():
                self._column(variant, quantity).put(list(map(variant.row, missing)), arrays)

    def _attacked(self, attack: Attack, pictures: list[AnyPicture], clean: Tensor) -> Tensor:
        """The attack's images, which cost enough to be kept. A failed attack changes nothing."""
        column = self.store.column(
            "attack", seed=self.seed, precision=self.precision, **attack.parts()
        )
        digests, images = np.array([picture.digest for picture in pictures]), clean.clone()
        is_kept = np.array([digest in column for digest in digests])
        if is_kept.any():
            images[is_kept] = torch.from_numpy(column.get(digests[is_kept].tolist())["pixels"])
        if not is_kept.all():
            originals = clean[~is_kept]
            seeds = image_seeds(originals, self.seed, "attack")
            # A minimal attack ends on the boundary, which lies elsewhere in another precision.
            made = run_attack(attack, self.model(self.precision), originals, seeds).images
            images[~is_kept] = made
            column.put(digests[~is_kept].tolist(), {"pixels": made.numpy()})
        return images

    def get(
        self, pictures: Sequence[AnyPicture], quantity: Quantity, variant: Variant = CLEAN
    ) -> dict[str, np.ndarray]:
        """A quantity's arrays, which must have been filled."""
        return self._column(variant, quantity).get(list(map(variant.row, pictures)))

    def bits(self, pictures: Sequence[AnyPicture], tap: Tap, variant: Variant = CLEAN) -> Bits:
        """A tap's bits, which must have been filled."""
        return Bits(self.get(pictures, tap, variant)["bits"], tap.size, tap.layout)

    def units(self, pictures: Sequence[AnyPicture], site: Site) -> np.ndarray:
        """``[image, unit]`` values of the clean images at a site."""
        self.fill(pictures, wanted=[site])
        return self.get(pictures, site)["units"]

    def predictions(self, pictures: Sequence[AnyPicture]) -> np.ndarray:
        """The output that the model picks for each clean image."""
        self.fill(pictures, wanted=[VERDICT])
        return self.get(pictures, VERDICT)["prediction"]

    def outcomes(
        self,
        attack: BudgetedAttack,
        pictures: Sequence[AnyPicture],
        labels: np.ndarray,
        epsilons: Sequence[float],
    ) -> Outcomes:
        """Which images withstand the attack, with each of the epsilons in place of its own."""
        column = self.store.column(
            "robustness", attack=attack.parts(), epsilons=epsilons, seed=self.seed
        )
        run = partial(attack_outcomes, attack, epsilons=epsilons, seed=self.seed)
        return Outcomes(**self._judged(column, run, pictures, labels))

    def distances(
        self, attack: Attack, pictures: Sequence[AnyPicture], labels: np.ndarray
    ) -> Distances:
        """How far an attack with no budget moves each image to fool the model."""
        column = self.store.column("robustness", attack=attack.parts(), seed=self.seed)
        run = partial(attack_distances, attack, seed=self.seed)
        return Distances(**self._judged(column, run, pictures, labels))

    def _judged(
        self,
        column: Column,
        run: Callable[[Subject, Tensor, np.ndarray], Outcomes | Distances],
        pictures: Sequence[AnyPicture],
        labels: np.ndarray,
    ) -> dict[str, np.ndarray]:
        # Copies of an image may have different labels.
        rows = [
            f"{picture.digest} {label}" for picture, label in zip(pictures, labels, strict=True)
        ]
        missing = list({row: index for index, row in enumerate(rows) if row not in column}.values())
        waiting = iter(missing)

        def step(group: list[AnyPicture], pixels: Tensor) -> None:
            own = [next(waiting) for _ in group]
            outcomes = run(self.subject, pixels, labels[own])
            column.put([rows[index] for index in own], outcomes._asdict())

        self._each_batch([pictures[index] for index in missing], step)
        return column.get(rows)
