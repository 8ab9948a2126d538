"""A sweep over a user's own training: a trial is a point of their axes, with its replicates."""

import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from bitexp.analysis.convergence import has_learnt
from bitexp.data.randomness import own_randomness
from bitexp.errors import InputError
from bitexp.experiments.base import Axis, Stage
from bitexp.experiments.replicated import TRIAL_METRICS, Replicated
from bitexp.experiments.train_data import SharedData, read_training_set
from bitexp.experiments.train_jobs import TrainAndMeasure
from bitexp.experiments.user_code import NamedFunction
from bitexp.measures.robustness import epsilon_metric
from bitexp.measures.smearing import SMEARING_METRICS
from bitexp.measures.strong_attack import StrongAttack, strong_metrics
from bitexp.models.own_training import require_lightning
from bitexp.records import Point, Record, grouped
from bitexp.settings.train import TrainSettings
from bitexp.settings.user_function import checked_fingerprint
from bitexp.settings.values import brief, show
from bitexp.store import Store, digest, make_key, seed_from

# Columns of the tables, and attributes of the study, that an axis would overwrite.
_TAKEN_NAMES = (
    *("replicate", "replicates", "seed", "side", "notes", "run_id", "on_front"),
    *("key", "error", "objective", "learnt", "failed"),
)


@dataclass(frozen=True, kw_only=True)
class Train(Replicated):
    """``object_digests`` identify each axis's values that are not numbers, by their labels.

    ``validated`` is the training side split once more, which only a search has.
    """

    kind = "train"

    settings: TrainSettings
    builder: NamedFunction
    object_digests: Mapping[str, Mapping[str, str]]
    tested: SharedData
    validated: SharedData | None

    @classmethod
    def build(cls, settings: TrainSettings, store: Store) -> Self:
        """Loads the user's code and reads the data."""
        metrics, attempt = _metrics(settings), uuid.uuid4().hex
        for own in settings.axes:
            if own.name in (*_TAKEN_NAMES, *metrics):
                raise InputError(f"axes: bitexp has a {own.name} of its own; rename the axis")
        builder = NamedFunction.find(settings.module)
        axes = {own.name: Axis("axes", own.values, own.is_logarithmic) for own in settings.axes}
        swept = [f"{name}={brief(axis.values)}" for name, axis in axes.items()]
        axes["replicates"] = Axis("replicates", (settings.replicates,))
        sides, searches = read_training_set(settings, store, attempt), settings.sampler != "grid"
        sharing = (settings.analysis_options, store, builder.modules)
        # A study cannot change the type of a parameter.
        types = {name: type(axis.values[0]).__name__ for name, axis in axes.items()}
        experiment = cls(
            store=store,
            title=" ".join([builder.name, *swept, f"x{settings.replicates}"]),
            axes=axes,
            digests={"data": sides.digest, "module": builder.digest, "axes": digest(types)},
            metrics=metrics,
            validating=searches,
            attempt=attempt,
            settings=settings,
            builder=builder,
            object_digests={
                own.name: {
                    label: checked_fingerprint([value], own.name).digest
                    for label, value in own.objects.items()
                }
                for own in settings.axes
            },
            tested=SharedData(sides, *sharing),
            validated=(
                SharedData(sides.held_out(settings.seed, "validation"), *sharing)
                if searches
                else None
            ),
        )
        experiment._check_first_point()
        return experiment

    def _check_first_point(self) -> None:
        """Refuses a module that could be trained but not measured, or that is not fresh."""
        point = {name: axis.values[0] for name, axis in self.axes.items()}
        build = self._bound(point)
        if self.is_scored(point, 0):
            return
        examples = self.data.examples
        with own_randomness(self.settings.seed):
            try:
                module, second = build.call(), build.call()
            except Exception:
                # Other points may do better, and this one's replicates will give the reason.
                return
            analysis = examples.analysis(require_lightning(module, build.name))
        trainable = {weights for weights in module.parameters() if weights.requires_grad}
        if not trainable.isdisjoint(second.parameters()):
            raise InputError(
                f"{build.name} gives each module the same weights, so one replicate would train on "
                "from another; make them anew inside it, or copy them with copy.deepcopy"
            )
        if isinstance(analysis.outputs, str):
            raise InputError(f"the module of {build.name} cannot be scored: {analysis.outputs}")

    @property
    def data(self) -> SharedData:
        """The data on which points are trained and scored."""
        return self.validated if self.validating and self.validated else self.tested

    def _bound(self, point: Point) -> NamedFunction:
        arguments = {
            own.name: own.argument(point[own.name])
            for own in self.settings.axes
            if own.name not in self.settings.LOOP_AXES or self.builder.takes(own.name)
        }
        return self.builder.bound(arguments)

    def _loop(self, point: Point) -> dict[str, Any]:
        """The epochs and the batch size, from the point or else from the settings."""
        return {n: point.get(n, getattr(self.settings, n)) for n in self.settings.LOOP_AXES}

    def _values(self, point: Point) -> dict[str, str]:
        return {own.name: show(point[own.name]) for own in self.settings.axes}

    def _seed(self, point: Point, replicate: int) -> int:
        return seed_from(self.settings.seed, replicate, self._values(point))

    def _training_key(self, point: Point, replicate: int) -> str:
        objects = {name: own[point[name]] for name, own in self.object_digests.items() if own}
        return make_key(
            "own_training",
            code=self.builder.digest,
            data=self.data.sides.digest,
            point=self._values(point) | objects,
            seed=self._seed(point, replicate),
            # Each of a loader's workers has its own generator.
            workers=self.settings.loader_workers,
            **self._loop(point),
        )

    @property
    def _strong(self) -> StrongAttack:
        return StrongAttack(self.settings.strong_steps, self.settings.strong_images)

    def network_key(self, point: Point, replicate: int) -> str:
        """A digest of the network's training and of how it is measured."""
        return make_key(
            "own_network",
            training=self._training_key(point, replicate),
            options=self.tested.options_digest,
            strong=asdict(self._strong),
        )

    def plan(self, points: list[Point]) -> list[Stage]:
        """A job for each missing network."""
        jobs = [
            TrainAndMeasure(
                build=self._bound(point),
                data=self.data,
                seed=self._seed(point, replicate),
                workers=self.settings.loader_workers,
                strong=self._strong,
                device=self.settings.device,
                training_key=self._training_key(point, replicate),
                network_key=self.network_key(point, replicate),
                attempt=self.attempt,
                **self._loop(point),
            )
            for point, replicate in self.missing(points)
        ]
        return [Stage("training", "networks", jobs)]

    def is_scored(self, point: Point, replicate: int) -> bool:
        """Its record is whole only with its weights."""
        has_weights = self._training_key(point, replicate) in self.store
        return has_weights and super().is_scored(point, replicate)

    def network(self, point: Point, replicate: int) -> Record:
        """Its measures, with its weights and its learning curve."""
        record = super().network(point, replicate)
        weights, facts = self.store.get(self._training_key(point, replicate))
        record.arrays |= grouped("weights", weights) | {"train_loss": np.array(facts["losses"])}
        record.metrics["finished"] = 1.0
        return record

    def run_params(self, point: Point) -> Point:
        """The swept values and the seed."""
        swept = {own.name: point[own.name] for own in self.settings.axes}
        return swept | {"seed": self.settings.seed}

    def learning_notes(self, networks: list[Record]) -> list[str]:
        """Those that do no better than guessing."""
        guessing = sum(not has_learnt(network) for network in networks)
        if not guessing:
            return []
        outcome = "get no verdict" if guessing == len(networks) else "are left out"
        return [f"{guessing} of {len(networks)} networks have not learnt, and {outcome}."]

    def trial_name(self, point: Point) -> str:
        """The swept values, or the function's name if there are none."""
        swept = " ".join(f"{name}={text}" for name, text in self._values(point).items())
        return swept or self.builder.name


def _metrics(settings: TrainSettings) -> list[str]:
    by_measure = {
        "accuracy": ["accuracy", "accuracy_images"],
        "robustness": [
            *("robustness", "zero_gradient"),
            *map(epsilon_metric, settings.epsilons),
            *strong_metrics(settings.epsilons),
        ],
        "smearing": list(SMEARING_METRICS),
        "h_c": ["h_c"],
    }
    measured = [name for each in settings.analysis_options.measures for name in by_measure[each]]
    return [*measured, *TRIAL_METRICS]
