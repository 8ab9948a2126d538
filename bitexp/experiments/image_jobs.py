"""The jobs of the experiments on images: filling the cache, and scoring what it holds."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from bitexp.bits.packed import row_bytes
from bitexp.data.labelled import AnyPicture
from bitexp.experiments.base import Progress, Stage
from bitexp.models.layers import Tap
from bitexp.pipeline.quantities import Quantity, Stability
from bitexp.pipeline.steps import Pipeline, Step
from bitexp.pipeline.variants import CLEAN, Variant
from bitexp.records import Record
from bitexp.store import Store
from bitexp.threads import spans

_NAME_BYTES, _LATENT_BYTES, _STABILITY_BYTES = 128, 8192, 2**16


def under_lightning(pipeline: Pipeline, progress: Progress, units: int) -> Pipeline:
    """The pipeline with a Trainer's loop, each pass of which counts as ``units`` of progress."""

    def loop(steps: Iterable[Step], count: int, device: str) -> None:
        from bitexp.models.predictor import Predictor

        def counted() -> Iterator[Step]:
            for done, step in enumerate(steps):
                progress(units * done / count)
                yield step

        Predictor().run(counted(), device)

    return replace(pipeline, loop=loop)


@dataclass(frozen=True)
class Fill:
    """A job that attacks and reads some images."""

    pipeline: Pipeline
    pictures: list[AnyPicture]
    variants: list[Variant]
    wanted: Sequence[Quantity]

    @property
    def units(self) -> int:
        """Its images."""
        return len(self.pictures)

    def run(self, store: Store, progress: Progress) -> None:
        """Fills whatever the cache still lacks."""
        pipeline = under_lightning(self.pipeline, progress, self.units)
        pipeline.fill(self.pictures, wanted=self.wanted, variants=self.variants)


def _bytes_of(quantity: Quantity) -> int:
    """About what one image's entry holds."""
    if isinstance(quantity, Stability):
        return _STABILITY_BYTES if quantity.taps else 0
    return row_bytes(quantity.size) if isinstance(quantity, Tap) else _LATENT_BYTES


def filling(
    title: str,
    pipeline: Pipeline,
    pictures: Iterable[AnyPicture],
    wanted: Sequence[Quantity],
    *,
    variants: Sequence[Variant] = (CLEAN,),
    images_per_job: int = 64,
) -> Stage:
    """Jobs for the pictures that lack something. One pass serves every layer of the sweep."""
    missing = pipeline.lacking(pictures, wanted=wanted, variants=variants)
    jobs = [
        Fill(pipeline, missing[span], [v.narrowed(missing[span]) for v in variants], wanted)
        for span in spans(len(missing), images_per_job)
    ]
    framing = pipeline.framing
    pixels = math.prod((framing.channels, framing.height, framing.width)) if framing else 0
    attacks = {variant.attack.stored_form for variant in variants if variant.attack}
    entries = sum(_NAME_BYTES + _bytes_of(each) for each in wanted)
    disk_bytes = len(missing) * (len(attacks) * pixels + len(variants) * entries)
    return Stage(title, "images", jobs, disk_bytes, ends_trials=False)


@dataclass(frozen=True)
class ScoreEachK:
    """A job that reads a layer's bits once and scores every k. ``keys`` maps k to its record."""

    score: Callable[[list[int]], list[Record]]
    keys: dict[int, str]

    @property
    def units(self) -> int:
        """Its trials."""
        return len(self.keys)

    def run(self, store: Store, progress: Progress) -> None:
        """Stores a record for each k."""
        for record, key in zip(self.score(list(self.keys)), self.keys.values(), strict=True):
            store.put_record(replace(record, key=key))
