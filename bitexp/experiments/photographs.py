"""What the two experiments on photographs share: the folder, the models and their taps."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bitexp.data.folders import ImageFolder, Source, for_validation
from bitexp.data.pictures import Picture
from bitexp.data.sources import IMAGE_SETS, locate
from bitexp.errors import InputError, redact
from bitexp.experiments.base import Axis, Experiment, Progress, Stage
from bitexp.experiments.extracting import Extract
from bitexp.experiments.features import Reader, Variant
from bitexp.models.classifier import ModelSpec
from bitexp.models.taps import Tap, choose_taps
from bitexp.records import Point, Record
from bitexp.settings.images import DetectSettings, FiedlerSettings
from bitexp.settings.values import Span, show
from bitexp.store import Store, digest
from bitexp.threads import spans


@dataclass(frozen=True)
class ScoreEachK:
    """A job that reads a layer's bits once and scores every k. ``keys`` maps k to its record."""

    score: Callable[[Store, list[int]], list[Record]]
    keys: dict[int, str]

    @property
    def units(self) -> int:
        return len(self.keys)

    def run(self, store: Store, progress: Progress) -> None:
        for record, key in zip(self.score(store, list(self.keys)), self.keys.values(), strict=True):
            store.put_record(replace(record, key=key))


class PhotographExperiment(Experiment):
    def __init__(self, settings: FiedlerSettings | DetectSettings, store: Store) -> None:
        super().__init__(settings, store)
        self.common = settings
        labels = Path(settings.labels).expanduser() if settings.labels else None
        self.folder = ImageFolder(locate(settings.data, IMAGE_SETS, store.downloads), labels)
        self.readers: dict[str, Reader] = {}
        self.weight_digests: dict[str, str] = {}

    def load_models(self, *, as_damagenet: bool = False) -> None:
        """Sets the readers and taps, and the axes of layer, k and weights."""
        settings = self.common
        for name, spec in ModelSpec.each(settings, self.reading).items():
            classifier = spec.load()
            framing = classifier.frame
            framing = framing.as_damagenet() if as_damagenet else framing
            self.readers[name] = Reader(
                spec, classifier.digest, framing, settings.precision, settings.seed
            )
            self.weight_digests[name] = classifier.weights_digest
        self.preprocessing = classifier.preprocessing
        self.taps = {tap.position: tap for tap in choose_taps(classifier.taps, settings.layers)}
        for tap in self.taps.values():
            if max(settings.k) > tap.size:
                raise InputError(
                    f"k is {max(settings.k)}, but layer {tap.position} ({tap.name}) has "
                    f"{tap.size} bits; choose k from 1 to {tap.size}"
                )
        layers: tuple = tuple(self.taps)
        if self.validating and len(settings.layers) == 1 and len(layers) > 1:
            layers = Span(layers[0], layers[-1])
        self.axes = {"layer": Axis("layers", layers), "k": Axis("k", settings.k, log=True)}
        if settings.weights:
            self.axes = {"weights": Axis("weights", tuple(self.readers))} | self.axes
        self.digests["weights"] = ",".join(self.weight_digests.values())
        self.digests["model"] = digest([reader.model_digest for reader in self.readers.values()])
        self.notes.append(
            f"Model {redact(settings.model)}: {framing.describe()}, "
            f"mean {show(self.preprocessing['mean'])}, "
            f"std {show(self.preprocessing['std'])}."
        )

    def load_sources(self, classes: Iterable[str]) -> None:
        settings = self.common
        tested = self.folder.sources(
            classes,
            self.store,
            seed=settings.seed,
            per_class=settings.images_per_class,
            drop_duplicates=settings.drop_duplicates,
        )
        self._sources = {False: tested}
        if self.validating:
            self._sources[True] = for_validation(tested, settings.seed)
        self._digests = {side: digest_sources(each) for side, each in self._sources.items()}
        self.digests["data"] = self._digests[False]
        self.notes += self.folder.notes

    @property
    def sources(self) -> list[Source]:
        return self._sources[self.validating]

    def reader(self, point: Point) -> Reader:
        return self.readers[point.get("weights", "")]

    def reader_identity(self, point: Point) -> list:
        reader = self.reader(point)
        tap = self.taps[point["layer"]].address
        return [reader.model_digest, repr(reader.framing), reader.precision, reader.seed, tap]

    def extraction(
        self,
        title: str,
        reader: Reader,
        pictures: Sequence[Picture],
        variants: Sequence[Variant],
        *,
        whole: bool,
        shard: int = 64,
    ) -> Stage:
        """Jobs for the pictures that lack an entry. One pass serves every layer of the sweep."""
        taps: list[Tap | None] = [*self.taps.values(), *([None] if whole else [])]
        missing = [
            picture
            for picture in {picture.digest: picture for picture in pictures}.values()
            if any(reader.lacks(self.store, picture, variant, taps) for variant in variants)
        ]
        jobs = [
            Extract(
                reader,
                missing[s],
                [v.narrowed(missing[s]) for v in variants],
                taps,
                self.common.device,
            )
            for s in spans(len(missing), shard)
        ]
        return Stage(
            title, "images", jobs, len(missing) * sum(reader.disk_bytes(v, taps) for v in variants)
        )


def digest_sources(sources: Iterable[Source]) -> str:
    return digest([(source.picture.digest, source.label, source.is_test) for source in sources])
