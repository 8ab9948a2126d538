"""The Fiedler sweep: a trial is a comparison of groups, a layer and a k."""

from collections import defaultdict
from functools import partial

import numpy as np

from bitexp.analysis.groups import Comparison, parse_comparisons
from bitexp.analysis.partition import partition_metrics, partition_records
from bitexp.data.folders import Source
from bitexp.data.imagenet import display_name, find_class
from bitexp.data.pictures import Picture
from bitexp.errors import InputError
from bitexp.experiments.base import Axis, Stage
from bitexp.experiments.features import CLEAN, Reader
from bitexp.experiments.photographs import PhotographExperiment, ScoreEachK, digest_sources
from bitexp.models.taps import Tap
from bitexp.records import Point, Record
from bitexp.settings.images import FiedlerSettings
from bitexp.settings.values import brief
from bitexp.store import Store, make_key


def _partition(
    reader: Reader, tap: Tap, sources: list[Source], groups: np.ndarray, store: Store, ks: list[int]
) -> list[Record]:
    bits = reader.bits(store, [source.picture for source in sources], CLEAN, tap)
    is_test = np.array([source.is_test for source in sources])
    return partition_records(bits, groups, is_test, ks, reader.seed)


class Fiedler(PhotographExperiment):
    kind = "fiedler"

    def __init__(self, settings: FiedlerSettings, store: Store) -> None:
        super().__init__(settings, store)
        self.settings, classes = settings, self.folder.classes
        parsed = parse_comparisons(settings.groups, classes, lambda name: find_class(name, classes))
        self.comparisons = {" vs ".join(_group_names(each, classes)): each for each in parsed}
        self.load_models()
        self.load_sources({name for each in parsed for group in each for name in group})
        self._members: dict[tuple[str, bool], tuple[list[Source], np.ndarray, str]] = {}
        for name in self.comparisons:
            for validating in self._sources:
                self._members[name, validating] = self._gather(name, validating)
        self.axes = {"comparison": Axis("groups", tuple(self.comparisons))} | self.axes
        self.metrics = [*partition_metrics(max(map(len, parsed))), "separating_k"]
        what = (
            next(iter(self.comparisons))[:60] if len(parsed) == 1 else f"{len(parsed)} comparisons"
        )
        self.title = f"{what} k={brief(settings.k)}"

    def _gather(self, name: str, validating: bool) -> tuple[list[Source], np.ndarray, str]:
        comparison = self.comparisons[name]
        group_of = {label: index for index, group in enumerate(comparison) for label in group}
        sources = [source for source in self._sources[validating] if source.label in group_of]
        for group in comparison:
            for is_test, side in (
                (False, "training"),
                (True, "validation" if validating else "test"),
            ):
                if not any(s.label in group and s.is_test == is_test for s in sources):
                    raise InputError(f"the group {'+'.join(group)} has no {side} images")
        return sources, np.array([group_of[s.label] for s in sources]), digest_sources(sources)

    def key(self, point: Point) -> str:
        name = point["comparison"]
        images = self._members[name, self.validating][2]
        identity = self.reader_identity(point), self.comparisons[name], self.settings.separation
        return make_key("fiedler", identity, images, point)

    def plan(self, points: list[Point]) -> list[Stage]:
        wanted: dict[tuple[Reader, str, int], dict[int, str]] = defaultdict(dict)
        for point in points:
            if not self.is_done(point):
                wanted[self.reader(point), point["comparison"], point["layer"]][point["k"]] = (
                    self.key(point)
                )
        pictures: dict[Reader, dict[Picture, None]] = defaultdict(dict)
        jobs = []
        for (reader, name, layer), keys in wanted.items():
            sources, groups, _ = self._members[name, self.validating]
            pictures[reader] |= dict.fromkeys(source.picture for source in sources)
            jobs.append(
                ScoreEachK(partial(_partition, reader, self.taps[layer], sources, groups), keys)
            )
        return [
            *(
                self.extraction("extracting", r, list(p), [CLEAN], whole=False)
                for r, p in pictures.items()
            ),
            Stage("partitioning", "trials", jobs),
        ]

    def record(self, point: Point) -> Record:
        record, tap = super().record(point), self.taps[point["layer"]]
        accuracy, k = record.metrics["fiedler_accuracy"], point["k"]
        # A k that fails ranks behind every k that separates, the nearer misses first.
        separates = accuracy >= self.settings.separation
        record.metrics["separating_k"] = k if separates else tap.size * (2 - accuracy)
        if not separates and self.settings.objective == "separating_k":
            record.notes.append(
                "The groups do not separate, so separating_k is a penalty and not a k."
            )
        record.params["layer_name"] = tap.name
        record.arrays["layer_shape"] = np.array(tap.shape)
        names = _group_names(self.comparisons[point["comparison"]], self.folder.classes)
        record.tables["groups"] = [{"group": i, "classes": name} for i, name in enumerate(names, 1)]
        return record

    def trial_name(self, point: Point) -> str:
        rest = {name: value for name, value in point.items() if name != "comparison"}
        return f"{super().trial_name(rest)} {point['comparison'][:80]}"


def _group_names(comparison: Comparison, classes: list[str]) -> list[str]:
    """Groups by their classes' names, or by folder where two classes share a name."""
    names = [display_name(folder) for folder in classes]
    shown = {
        f: name if names.count(name) == 1 else f for f, name in zip(classes, names, strict=True)
    }
    return ["+".join(shown[label] for label in group) for group in comparison]
