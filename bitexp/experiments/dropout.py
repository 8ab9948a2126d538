"""The dropout sweep: a trial is a rate, a width and a weight decay, with its replicates."""

import uuid
from dataclasses import dataclass, fields, replace
from itertools import groupby
from typing import Self

import numpy as np
import torch

from bitexp.attacks.base import LOSSES
from bitexp.data.digits import DigitSource
from bitexp.experiments.base import Axis, Experiment, Stage
from bitexp.experiments.training import TrainAndScore, network_key
from bitexp.measures.digit_network import Scoring, network_metrics
from bitexp.models.stack import convergence
from bitexp.models.stack.network import Plan, as_module
from bitexp.models.subject import Subject
from bitexp.records import Point, Record, finite
from bitexp.settings.dropout import DropoutSettings
from bitexp.settings.values import brief, show
from bitexp.store import Store, make_key
from bitexp.threads import spans

# A cluster gets small stacks, so that every worker has one.
_STACK, _CLUSTER_STACK = 104, 8
_CURVE_POINTS = 60
_TRIAL_ONLY = ("effective_rate", "networks", "converged_networks", "finished")


@dataclass(frozen=True, kw_only=True)
class Dropout(Experiment):
    """``whole`` is the data with its own test side."""

    kind = "dropout"

    settings: DropoutSettings
    whole: DigitSource
    scoring: Scoring

    @classmethod
    def build(cls, settings: DropoutSettings, store: Store) -> Self:
        """Reads the data."""
        whole = DigitSource.find(settings.data, store.downloads, uuid.uuid4().hex)
        scoring = Scoring(*(getattr(settings, field.name) for field in fields(Scoring)))
        axes = {
            "rate": Axis("rates", settings.rates),
            "width": Axis("widths", settings.widths),
            "weight_decay": Axis("weight_decays", settings.weight_decays, log=True),
            "replicates": Axis("replicates", (settings.replicates,)),
        }
        metrics = [*network_metrics(scoring, whole.load().classes), *_TRIAL_ONLY]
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

    def _plans(self, point: Point) -> list[Plan]:
        values: dict = dict(self.settings) | point | {"replicate": 0}
        first = Plan(*(values[field.name] for field in fields(Plan)))
        return [replace(first, replicate=replicate) for replicate in range(point["replicates"])]

    def _network_key(self, plan: Plan) -> str:
        return network_key(self.source.load().digest, plan, self.scoring)

    def key(self, point: Point) -> str:
        """The first network's key stands for all, which differ only in their number."""
        first = self._network_key(self._plans(point)[0])
        return make_key("dropout", first_network=first, replicates=point["replicates"])

    def is_done(self, point: Point) -> bool:
        """Whether every network of the trial has been scored."""
        return all(self._network_key(plan) in self.store for plan in reversed(self._plans(point)))

    def plan(self, points: list[Point]) -> list[Stage]:
        """Stacks of the missing networks, each of one width."""
        data = self.source.load()
        missing = [
            p
            for point in points
            for p in self._plans(point)
            if self._network_key(p) not in self.store
        ]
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

    def record(self, point: Point) -> Record:
        """The trial, with its networks as children."""
        plans, networks = self._plans(point), []
        swept = {name: point[name] for name in ("rate", "width", "weight_decay")}
        swept["effective_rate"] = plans[0].effective_rate
        family = self._network_key(plans[0])
        for plan in plans:
            network = self.store.get_record(self._network_key(plan))
            network.name = f"{self.trial_name(point)} #{plan.replicate}"
            network.params = swept | {"replicate": plan.replicate, "seed": plan.seed}
            network.metrics = finite(network.metrics | swept)
            network.tags["bitexp.family"] = family
            networks.append(network)
        trial = _trial_of(networks)
        trial.metrics |= swept
        return trial

    def trial_name(self, point: Point) -> str:
        """The weight decay is shown only if there is one."""
        shown = ["rate", "width", *(["weight_decay"] if point["weight_decay"] else [])]
        return " ".join(f"{name}={show(point[name])}" for name in shown)

    def summary(self, trials: list[Record]) -> Record:
        """An attack on one test image, for the report's first figure."""
        data, weights = self.source.load(), trials[0].children[0].group("weights")
        index = int(np.argmax(data.test_labels == min(6, len(data.classes) - 1)))
        image = torch.from_numpy(data.test_images[index : index + 1]) / 255
        label = torch.from_numpy(data.test_labels[index : index + 1])
        model = as_module(
            {name: torch.from_numpy(w) for name, w in weights.items()}, self.settings.output
        )
        gradient, _ = Subject(model, image).gradient(image, label, LOSSES[self.scoring.fgsm_loss])
        example = torch.cat([image, gradient.sign()]).reshape(2, *data.shape).numpy()
        return Record(arrays={"fgsm_example": example, "classes": data.classes})


def _trial_of(networks: list[Record]) -> Record:
    """Means over the networks that count. The shares finished and converged are of them all."""
    for network in networks:
        network.metrics |= {
            "finished": float(convergence.has_finished(network)),
            "converged": float(convergence.has_converged(network)),
        }
    counted = convergence.counted(networks)
    controls = convergence.counted(networks, convergence.CONTROL)
    trial = Record(children=networks, notes=sorted({note for n in networks for note in n.notes}))
    for name in dict.fromkeys(name for network in networks for name in network.metrics):
        if name in ("finished", "converged", "smearing_shuffled"):
            among = networks
        else:
            among = controls if name.startswith(convergence.CONTROL) else counted
        if values := [network.metrics[name] for network in among if name in network.metrics]:
            trial.metrics[name] = float(np.mean(values))
    converged = sum(map(convergence.has_converged, networks))
    trial.metrics |= {"networks": len(networks), "converged_networks": converged}
    unfinished = len(networks) - sum(map(convergence.has_finished, networks))
    if unfinished == len(networks):
        trial.notes.append("No network converged; use --epochs N to train for a fixed length.")
    elif unfinished:
        trial.notes.append(f"{unfinished} networks did not converge and are left out.")
    trial.notes += convergence.learning_notes(networks)
    first = (counted or networks)[0]
    trial.arrays = {name: array for name, array in first.arrays.items() if "/" not in name}
    trial.arrays["fgsm_curves"] = np.stack([network.arrays["fgsm_curve"] for network in networks])
    for name in ("train_loss", "stop_check"):
        curves = [network.arrays[name] for network in networks]
        epochs = np.unique(
            np.geomspace(1, max(map(len, curves)), _CURVE_POINTS).round().astype(int)
        )
        trial.histories[name] = [
            (
                int(epoch),
                float(np.mean([curve[epoch - 1] for curve in curves if len(curve) >= epoch])),
            )
            for epoch in epochs
        ]
    return trial
