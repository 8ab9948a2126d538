"""The Fiedler sweep: a trial is a comparison of groups, a layer and a k."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Self

from bitexp.analysis.groups import Comparison, group_names, parse_comparisons
from bitexp.analysis.partition import partition_metrics
from bitexp.analysis.tracing_back import misassigned
from bitexp.data.imagenet import find_class
from bitexp.data.labelled import AnyPicture, Source, digest_sources, pictures_of
from bitexp.errors import InputError
from bitexp.experiments.base import Axis, Experiment, Stage
from bitexp.experiments.image_data import open_images, read_splits
from bitexp.experiments.image_jobs import ScoreEachK, filling
from bitexp.experiments.studied_models import Checkpoints, digests_of
from bitexp.measures.separation import members, partition
from bitexp.records import Point, Record
from bitexp.settings.images import FiedlerSettings
from bitexp.settings.values import brief
from bitexp.store import Store, make_key

_MOST_GROUPS_NAMED = 4
_MOST_PARTITIONS_SHOWN = 6


@dataclass(frozen=True)
class _Compared:
    """A comparison with its groups' names, its images and their digest."""

    groups: Comparison
    names: list[str]
    sources: list[Source]
    digest: str

    @classmethod
    def of(
        cls, groups: Comparison, names: list[str], sources: list[Source], held_out: str
    ) -> "_Compared":
        own = members(groups, sources)
        present = {(source.label, source.is_test) for source in own}
        for group in groups:
            for is_test, side in ((False, "training"), (True, held_out)):
                if not any((label, is_test) in present for label in group):
                    raise InputError(f"the group {'+'.join(group)} has no {side} images")
        return cls(groups, names, own, digest_sources(own))


@dataclass(frozen=True, kw_only=True)
class Fiedler(Experiment):
    """``comparisons`` is by a comparison's name and by whether it is scored on validation data."""

    kind = "fiedler"

    settings: FiedlerSettings
    checkpoints: Checkpoints
    comparisons: dict[tuple[str, bool], _Compared]

    @classmethod
    def build(cls, settings: FiedlerSettings, store: Store) -> Self:
        """Finds the classes, loads the models and reads the images."""
        images, validating = open_images(settings, store), settings.sampler != "grid"
        classes = images.classes
        parsed = parse_comparisons(settings.groups, classes, lambda name: find_class(name, classes))
        checkpoints = Checkpoints.load(settings, images, store)
        wanted = {name for each in parsed for group in each for name in group}
        splits, comparisons = read_splits(images, wanted, settings, store), {}
        for groups in parsed:
            names = group_names(groups, classes)
            for side in sorted({False, validating}):
                comparisons[" vs ".join(names), side] = _Compared.of(
                    groups, names, splits.of(side), "validation" if side else "test"
                )
        titles = tuple(dict.fromkeys(name for name, _ in comparisons))
        what = titles[0][:60] if len(titles) == 1 else f"{len(titles)} comparisons"
        if len(titles) == 1 and len(parsed[0]) > _MOST_GROUPS_NAMED:
            what = f"{len(parsed[0])} groups"
        models = list(checkpoints.models.values())
        return cls(
            store=store,
            title=f"{what} k={brief(settings.k)}",
            axes={"comparison": Axis("groups", titles)} | checkpoints.axes,
            digests=digests_of(models) | {"data": digest_sources(splits.tested)},
            metrics=[*partition_metrics(max(map(len, parsed))), "separating_k"],
            notes=[models[0].describe(), *images.notes],
            validating=validating,
            settings=settings,
            checkpoints=checkpoints,
            comparisons=comparisons,
        )

    def _compared(self, point: Point) -> _Compared:
        return self.comparisons[point["comparison"], self.validating]

    def key(self, point: Point) -> str:
        """The model, the layer, the images, and how they are partitioned and judged."""
        compared = self._compared(point)
        return make_key(
            "fiedler",
            **self.checkpoints.model(point).parts(),
            **self.checkpoints.taps[point["layer"]].parts(),
            groups=compared.groups,
            images=compared.digest,
            laplacian=self.settings.laplacian,
            separation=self.settings.separation,
            point=point,
        )

    def plan(self, points: list[Point]) -> list[Stage]:
        """One pass over each model's images, then one job for each comparison and layer."""
        pictures: dict[str, list[AnyPicture]] = defaultdict(list)
        jobs: dict[tuple, ScoreEachK] = {}
        for point in (point for point in points if not self.is_done(point)):
            weights, compared = point.get("weights", ""), self._compared(point)
            shared = weights, point["comparison"], point["layer"]
            if shared not in jobs:
                pictures[weights] += pictures_of(compared.sources)
                score = partial(
                    partition,
                    self.checkpoints.model(point).pipeline,
                    self.checkpoints.taps[point["layer"]],
                    *(compared.groups, compared.names, compared.sources, self.settings.laplacian),
                )
                jobs[shared] = ScoreEachK(score, {})
            jobs[shared].keys[point["k"]] = self.key(point)
        taps = list(self.checkpoints.taps.values())
        stages = [
            filling("extracting", self.checkpoints.models[weights].pipeline, each, taps)
            for weights, each in pictures.items()
        ]
        return [*stages, Stage("partitioning", "trials", list(jobs.values()))]

    def record(self, point: Point) -> Record:
        """The partition's record, with ``separating_k`` if the groups do separate."""
        record, tap = super().record(point), self.checkpoints.taps[point["layer"]]
        accuracy = record.metrics.get("fiedler_accuracy")
        if accuracy is not None and accuracy >= self.settings.separation:
            record.metrics["separating_k"] = min(point["k"], tap.size)
        elif "separating_k" in (self.settings.objective, *self.settings.objectives):
            record.notes.insert(0, "The groups do not separate, so there is no separating_k.")
        record.notes += self.checkpoints.notes(point)
        record.params["layer_name"] = tap.name
        names = self._compared(point).names
        record.tables["groups"] = [{"group": i, "classes": name} for i, name in enumerate(names, 1)]
        return record

    def search_value(self, trial: Record, objective: str) -> float | None:
        """A k that fails ranks behind every k that separates, the nearer misses first."""
        if objective != "separating_k" or objective in trial.metrics:
            return super().search_value(trial, objective)
        accuracy = trial.metrics.get("fiedler_accuracy")
        largest = max(tap.size for tap in self.checkpoints.taps.values())
        return None if accuracy is None else largest * (2 - accuracy)

    def summary(self, trials: list[Record]) -> Record:
        """The misassigned pictures at the last layer of each series."""
        last: dict[tuple, Record] = {}
        for trial in (trial for trial in trials if trial.tags["bitexp.side"] == "test"):
            last[tuple(trial.params.get(name) for name in ("weights", "comparison", "k"))] = trial
        partitions = {}
        for trial in list(last.values())[:_MOST_PARTITIONS_SHOWN]:
            sources = self.comparisons[trial.params["comparison"], False].sources
            partitions[trial.name] = trial.tables["assignments"], [s for s in sources if s.is_test]
        return misassigned(partitions, self.checkpoints.model(trials[0].params).pipeline.framing)

    def trial_name(self, point: Point) -> str:
        """The comparison goes last, since it can be long."""
        rest = {name: value for name, value in point.items() if name != "comparison"}
        return f"{super().trial_name(rest)} {point['comparison'][:80]}"
