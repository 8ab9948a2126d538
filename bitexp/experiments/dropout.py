"""The dropout sweep: a trial is a rate, a width and any remedies, with its replicates."""

import uuid
from dataclasses import dataclass, fields, replace
from itertools import groupby
from typing import Self

import numpy as np
import torch

from bitexp.analysis import convergence
from bitexp.attacks.base import LOSSES
from bitexp.data.digits import DigitSource
from bitexp.experiments.base import Axis, Stage
from bitexp.experiments.dropout_jobs import TrainAndScore, network_key
from bitexp.experiments.replicated import TRIAL_METRICS, Replicated
from bitexp.measures.digit_network import Scoring, network_metrics
from bitexp.models.stack.network import Plan, as_module
from bitexp.models.stack.remedies import Remedies
from bitexp.models.subject import Subject
from bitexp.records import Point, Record
from bitexp.settings.dropout import DropoutSettings
from bitexp.settings.values import brief, show
from bitexp.store import Store
from bitexp.threads import spans

# A cluster gets small stacks, so that every worker has one.
_STACK, _CLUSTER_STACK = 104, 8
_OPTIONAL_AXES = ("weight_decay", *Remedies._fields)


@dataclass(frozen=True, kw_only=True)
class Dropout(Replicated):
    """``whole`` is the data with its own test side."""

    kind = "dropout"

    settings: DropoutSettings
    whole: DigitSource
    scoring: Scoring

    @classmethod
    def build(cls, settings: DropoutSettings, store: Store) -> Self:
        """Reads the data."""
        attempt = uuid.uuid4().hex
        whole = DigitSource.find(settings.data, store.downloads, attempt)
        scoring = Scoring(*(getattr(settings, field.name) for field in fields(Scoring)))
        axes = {
            "rate": Axis("rates", settings.rates),
            "width": Axis("widths", settings.widths),
            "weight_decay": Axis("weight_decays", settings.weight_decays, log=True),
            "adversarial_epsilon": Axis("adversarial_epsilons", settings.adversarial_epsilons),
            "l1_penalty": Axis("l1_penalties", settings.l1_penalties, log=True),
            "smearing_penalty": Axis("smearing_penalties", settings.smearing_penalties, log=True),
            "replicates": Axis("replicates", (settings.replicates,)),
        }
        metrics = [
            *network_metrics(scoring, whole.load().classes),
            "effective_rate",
            *TRIAL_METRICS,
        ]
        if settings.epochs or not settings.control_steps:
            metrics = [name for name in metrics if not name.startswith("control_")]
        swept = [axis for axis in axes.values() if len(axis.values) > 1] or [axes["rate"]]
        values = " ".join(f"{axis.setting}={brief(axis.values)}" for axis in swept)
        experiment = cls(
            store=store,
            title=f"{values} x{settings.replicates} {settings.protocol}",
            axes=axes,
            digests={"data": whole.load().digest},
            metrics=metrics,
            validating=settings.sampler != "grid",
            attempt=attempt,
            settings=settings,
            whole=whole,
            scoring=scoring,
        )
        # A validation split that cannot be made should fail now.
        experiment.source.load()
        return experiment

    @property
    def source(self) -> DigitSource:
        """The data on which points are trained and scored."""
        return replace(self.whole, validation_seed=self.settings.seed if self.validating else None)

    def _plan(self, point: Point, replicate: int) -> Plan:
        return Plan.of(dict(self.settings) | point | {"replicate": replicate})

    def network_key(self, point: Point, replicate: int) -> str:
        """A digest of the data, the network's plan and how it is scored."""
        return network_key(self.source.load().digest, self._plan(point, replicate), self.scoring)

    def plan(self, points: list[Point]) -> list[Stage]:
        """Stacks of the missing networks, each of one width."""
        data = self.source.load()
        missing = [self._plan(*network) for network in self.missing(points)]
        size, jobs = _CLUSTER_STACK if self.settings.scheduler else _STACK, []
        for _, group in groupby(sorted(missing, key=lambda p: p.width), key=lambda p: p.width):
            plans = list(group)
            jobs += [
                TrainAndScore(
                    self.source, data.digest, plans[span], self.scoring, self.settings.device
                )
                for span in spans(len(plans), size)
            ]
        # Weights and two moments, and two snapshots in each of two entries.
        disk = sum(7 * 4 * plan.width * data.train_images.shape[1] for plan in missing)
        return [Stage("training", "networks", jobs, disk)]

    def run_params(self, point: Point) -> Point:
        """The swept values, the effective rate, the seed and the protocol."""
        swept = {name: value for name, value in point.items() if name != "replicates"}
        effective_rate = self._plan(point, 0).effective_rate
        fixed = {"seed": self.settings.seed, "protocol": self.settings.protocol}
        return swept | {"effective_rate": effective_rate} | fixed

    def learning_notes(self, networks: list[Record]) -> list[str]:
        """Those that did not meet the stop rule, and those that have not learnt."""
        unfinished, notes = len(networks) - sum(map(convergence.has_finished, networks)), []
        if unfinished == len(networks):
            notes.append("No network converged; use --epochs N to train for a fixed length.")
        elif unfinished:
            notes.append(f"{unfinished} networks did not converge and are left out.")
        return notes + convergence.learning_notes(networks)

    def trial_name(self, point: Point) -> str:
        """A weight decay or a remedy is shown only if there is one."""
        shown = ["rate", "width", *(name for name in _OPTIONAL_AXES if point[name])]
        return " ".join(f"{name}={show(point[name])}" for name in shown)

    def summary(self, trials: list[Record]) -> Record:
        """An attack on one test image, for the report's figure of FGSM."""
        data, networks = self.source.load(), [n for trial in trials for n in trial.children]
        scored = [network for network in networks if not convergence.has_failed(network)]
        if not scored:
            return Record()
        weights = self.store.get_record(scored[0].key).group("weights")
        index = int(np.argmax(data.test_labels == min(6, len(data.classes) - 1)))
        image = torch.from_numpy(data.test_images[index : index + 1]) / 255
        label = torch.from_numpy(data.test_labels[index : index + 1])
        model = as_module(
            {name: torch.from_numpy(w) for name, w in weights.items()}, self.settings.output
        )
        gradient, _ = Subject(model, image).gradient(image, label, LOSSES[self.scoring.fgsm_loss])
        example = torch.cat([image, gradient.sign()]).reshape(2, *data.shape).numpy()
        return Record(arrays={"fgsm_example": example, "classes": data.classes})
