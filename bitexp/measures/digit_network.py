"""Everything that is measured on one trained digit network."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from bitexp.attacks.robustness import Outcomes, fgsm_outcomes
from bitexp.measures.analysis import attempt
from bitexp.measures.hessian import hessian_record, hessian_rows
from bitexp.measures.robustness import epsilon_metric
from bitexp.measures.smearing import SMEARING_METRICS, smearing_record
from bitexp.measures.strong_attack import StrongAttack, strong_metrics
from bitexp.models.stack.network import Network, balanced_accuracies
from bitexp.models.subject import Subject
from bitexp.records import Record, finite, grouped
from bitexp.store import seed_from
from bitexp.threads import spans

_CONTROLLED = ("robustness", "strong_robustness", "accuracy", "smearing", "h_c", "test_accuracy")


@dataclass(frozen=True)
class Scoring:
    """The settings that decide how a trained network is measured."""

    fgsm_epsilons: tuple[float, ...]
    fgsm_loss: str
    strong_steps: int
    strong_images: int
    relay_measure: str
    relay_matrix: str
    smearing_form: str


@dataclass(frozen=True)
class Side:
    """``[image, pixel]`` values in [0, 1], and each image's output position."""

    images: Tensor
    labels: np.ndarray


def network_metrics(scoring: Scoring, classes: np.ndarray) -> list[str]:
    """The names that ``score_network`` can log."""
    kinds = ["accuracy", "top1", *(f"accuracy_class_{label}" for label in classes)]
    return [
        *("robustness", "accuracy", "h_c", "epochs", "zero_gradient", "control_epochs"),
        *SMEARING_METRICS,
        *(f"control_{name}" for name in _CONTROLLED),
        *(f"{side}_{kind}" for side in ("train", "test") for kind in kinds),
        *map(epsilon_metric, scoring.fgsm_epsilons),
        *strong_metrics(scoring.fgsm_epsilons),
    ]


def score_network(
    network: Network, train: Side, test: Side, classes: np.ndarray, scoring: Scoring
) -> Record:
    """The record of a network where it stopped, with its control's metrics if it has one."""
    plan, seed = network.plan, seed_from(network.plan.entropy(), "scoring")
    models = {name: network.module(name).to(test.images.device) for name in network.snapshots}
    scorer = _Scorer(train, test, classes, scoring, plan.midpoint, seed)
    # The shuffled reference is slow and varies little, so a trial takes its first network's.
    record = scorer.score(models["final"], is_final=True, shuffles=plan.replicate == 0)
    record.metrics |= {"epochs": network.stop_epoch, "converged": float(network.converged)}
    if "control" in models:
        control = scorer.score(models["control"], is_final=False, shuffles=False).metrics
        record.metrics |= finite({name: control.get(name) for name in _CONTROLLED}, "control_")
        record.metrics["control_epochs"] = plan.control_epoch(len(train.labels))
    for name, model in models.items():
        weights = {key: value.cpu().numpy() for key, value in model.state_dict().items()}
        record.arrays |= grouped("weights" if name == "final" else "control_weights", weights)
    record.arrays["train_loss"] = np.array(network.losses[: network.stop_epoch], np.float32)
    record.arrays["stop_check"] = np.array(network.accuracies[: network.stop_epoch], np.float32)
    return record


@dataclass(frozen=True)
class _Scorer:
    train: Side
    test: Side
    classes: np.ndarray
    scoring: Scoring
    midpoint: float
    seed: int

    def score(self, model: nn.Sequential, *, is_final: bool, shuffles: bool) -> Record:
        subject = Subject(model, self.test.images, fold=False)
        with subject.in_use():
            hidden, outputs = self._read(subject, self.test)
            record = self._robustness(subject, model)
            record.metrics |= self._accuracies("test", outputs, self.test.labels)
            record.metrics["accuracy"] = record.metrics["test_top1"]
            if is_final:
                train_outputs = self._read(subject, self.train)[1]
                record.metrics |= self._accuracies("train", train_outputs, self.train.labels)
            record.absorb(attempt("smearing", lambda: self._smearing(hidden, outputs, shuffles)))
            record.absorb(attempt("h_c", lambda: self._hessian(subject)))
        return record

    def _read(self, subject: Subject, side: Side) -> tuple[np.ndarray, np.ndarray]:
        """The hidden layer's values and the outputs."""
        site = subject.choose_site(".1")
        reading: Any = subject.read(side.images, [site], logits=True)
        return reading.units[site], reading.logits.cpu().numpy()

    def _accuracies(self, side: str, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        each = balanced_accuracies(outputs, labels, self.midpoint)
        metrics = {f"accuracy_class_{c}": a for c, a in zip(self.classes, each, strict=True)}
        metrics |= {"accuracy": each.mean(), "top1": np.mean(outputs.argmax(axis=1) == labels)}
        return finite(metrics, f"{side}_")

    def _robustness(self, subject: Subject, model: nn.Sequential) -> Record:
        epsilons, test = self.scoring.fgsm_epsilons, self.test
        outcomes = Outcomes.concatenate(
            [
                fgsm_outcomes(
                    subject, test.images[s], test.labels[s], epsilons, loss=self.scoring.fgsm_loss
                )
                for s in spans(len(test.labels), subject.batch_size)
            ]
        )
        curve = outcomes.accuracies
        metrics = dict(zip(map(epsilon_metric, epsilons), curve, strict=True))
        metrics |= {"robustness": curve.mean(), "zero_gradient": outcomes.unmoved.mean()}
        arrays = {"fgsm_epsilons": np.array(epsilons), "fgsm_curve": curve}
        record = Record(metrics=finite(metrics), arrays=arrays)
        # The output's activation keeps the order of the classes, but flattens their gradients.
        unsquashed = Subject(model[:-1], test.images, fold=False)
        strong = StrongAttack(self.scoring.strong_steps, self.scoring.strong_images)
        with unsquashed.in_use():
            pixels_of = test.images.__getitem__
            record.absorb(strong.record(unsquashed, pixels_of, test.labels, epsilons, outcomes))
        return record

    def _smearing(self, hidden: np.ndarray, outputs: np.ndarray, shuffles: bool) -> Record:
        return smearing_record(
            hidden,
            self.test.labels,
            shuffle_seed=self.seed if shuffles else None,
            predictions=outputs.argmax(axis=1),
            measure=self.scoring.relay_measure,
            matrix_form=self.scoring.relay_matrix,
            form=self.scoring.smearing_form,
        )

    def _hessian(self, subject: Subject) -> Record:
        head, rows = subject.head, hessian_rows(self.train.labels, self.seed)
        inputs = subject.read(self.train.images[rows], [head.start]).units[head.start]
        return hessian_record(head, inputs, self.train.labels[rows])
