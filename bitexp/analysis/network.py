"""Everything that is measured on one trained digit network."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from bitexp.analysis.sharing import SMEARING_METRICS, attempt, hessian_record, smearing_record
from bitexp.attacks.robustness import fgsm_curve
from bitexp.models.stack.network import Network, balanced_accuracies
from bitexp.records import Record, finite, grouped
from bitexp.settings.values import show
from bitexp.store import seed_from

_CONTROLLED = ("robustness", "smearing", "h_c", "test_accuracy")


@dataclass(frozen=True)
class Scoring:
    fgsm_epsilons: tuple[float, ...]
    fgsm_loss: str
    relay_measure: str
    relay_matrix: str
    smearing_form: str


@dataclass(frozen=True)
class Side:
    """``[image, pixel]`` values in [0, 1], and each image's output position."""

    images: Tensor
    labels: np.ndarray


def epsilon_metric(epsilon: float, attack: str = "fgsm") -> str:
    """As in fgsm_accuracy_0.05 and fgsm_accuracy_8_255."""
    return f"{attack}_accuracy_{show(float(epsilon)).replace('/', '_')}"


def network_metrics(scoring: Scoring, classes: np.ndarray) -> list[str]:
    """The names that ``score_network`` can log."""
    kinds = ["accuracy", "top1", *(f"accuracy_class_{label}" for label in classes)]
    return [
        *("robustness", "h_c", "epochs", "converged", "zero_gradient", "control_epochs"),
        *SMEARING_METRICS,
        *(f"control_{name}" for name in _CONTROLLED),
        *(f"{side}_{kind}" for side in ("train", "test") for kind in kinds),
        *map(epsilon_metric, scoring.fgsm_epsilons),
    ]


def score_network(
    network: Network, train: Side, test: Side, classes: np.ndarray, scoring: Scoring
) -> Record:
    seed, midpoint = seed_from(network.plan.entropy(), "scoring"), network.plan.midpoint

    def accuracies(name: str, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        each = balanced_accuracies(outputs, labels, midpoint)
        metrics = {f"accuracy_class_{label}": a for label, a in zip(classes, each, strict=True)}
        metrics |= {"accuracy": each.mean(), "top1": np.mean(outputs.argmax(axis=1) == labels)}
        return finite(metrics, f"{name}_")

    def score(model: nn.Sequential, shuffle_seed: int | None) -> Record:
        hidden = model[:2](test.images)
        outputs = model[2:](hidden).cpu().numpy()
        curve = fgsm_curve(
            model, test.images, test.labels, scoring.fgsm_epsilons, scoring.fgsm_loss
        )
        metrics = dict(
            zip(map(epsilon_metric, scoring.fgsm_epsilons), curve.accuracies, strict=True)
        )
        metrics |= {"robustness": curve.accuracies.mean(), "zero_gradient": curve.zero_gradient}
        record = Record(
            metrics=finite(metrics) | accuracies("test", outputs, test.labels),
            arrays={
                "fgsm_epsilons": np.array(scoring.fgsm_epsilons),
                "fgsm_curve": curve.accuracies,
            },
        )
        attempt(
            record,
            "smearing",
            lambda: smearing_record(
                hidden.cpu().numpy(),
                test.labels,
                outputs.argmax(axis=1),
                shuffle_seed=shuffle_seed,
                measure=scoring.relay_measure,
                matrix_form=scoring.relay_matrix,
                form=scoring.smearing_form,
            ),
        )
        attempt(record, "h_c", lambda: hessian_record(model, train.images, train.labels, seed))
        return record

    models = {name: network.module(name).to(test.images.device) for name in network.snapshots}
    with torch.no_grad():
        # The shuffled reference is slow and varies little, so a trial takes its first network's.
        record = score(models["final"], seed if network.plan.replicate == 0 else None)
        record.metrics |= accuracies(
            "train", models["final"](train.images).cpu().numpy(), train.labels
        )
        record.metrics |= {"epochs": network.stop_epoch, "converged": float(network.converged)}
        if "control" in models:
            control = score(models["control"], None).metrics
            record.metrics |= finite({name: control.get(name) for name in _CONTROLLED}, "control_")
            record.metrics["control_epochs"] = network.plan.control_epoch(len(train.labels))
    for name, model in models.items():
        weights = {key: value.cpu().numpy() for key, value in model.state_dict().items()}
        record.arrays |= grouped("weights" if name == "final" else "control_weights", weights)
    record.arrays["train_loss"] = np.array(network.losses[: network.stop_epoch], np.float32)
    record.arrays["stop_check"] = np.array(network.accuracies[: network.stop_epoch], np.float32)
    return record
