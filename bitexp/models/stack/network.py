"""One network in training: its plan, its random draws, its state and its stop rule."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from torch import nn

from bitexp.models.stack.remedies import Remedies
from bitexp.store import seed_from


@dataclass(frozen=True)
class Plan:
    """Everything but the data that decides how a network comes out."""

    seed: int
    replicate: int
    rate: float
    width: int
    weight_decay: float
    output: str
    targets: str
    dropout_on: str
    dropout_repeats: int
    learning_rate: float
    batch_size: int
    epochs: int | None
    max_epochs: int
    control_steps: int
    stop_metric: str
    stop_with_dropout: bool
    stop_images: int
    stop_accuracy: float
    adversarial_epsilon: float = 0.0
    l1_penalty: float = 0.0
    smearing_penalty: float = 0.0

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Plan":
        """The plan among some settings and swept values."""
        return cls(**{each.name: values[each.name] for each in fields(cls) if each.name in values})

    @property
    def remedies(self) -> Remedies:
        """The strength of each remedy."""
        return Remedies(*(float(getattr(self, name)) for name in Remedies._fields))

    @property
    def effective_rate(self) -> float:
        """The share of units lost to all repeats of dropout together."""
        return 1 - (1 - self.rate) ** self.dropout_repeats

    @property
    def off_target(self) -> float:
        """The target of every output but the true class's, whose target is 1."""
        return -1.0 if self.targets == "signed" else 0.0

    @property
    def midpoint(self) -> float:
        """An output above this claims its class."""
        return (1 + self.off_target) / 2

    def threshold(self, layer: str) -> int:
        """A unit of the layer is kept if its 32-bit draw reaches this."""
        return min(int(self.effective_rate * 2**32), 2**32 - 1) if layer == self.dropout_on else 0

    def steps_per_epoch(self, images: int) -> int:
        """A short last batch counts as a step."""
        return math.ceil(images / self.batch_size)

    def control_epoch(self, images: int) -> int:
        """The epoch after which the control's weights are kept, or 0 for no control."""
        return 0 if self.epochs else math.ceil(self.control_steps / self.steps_per_epoch(images))

    def shared(self) -> "Plan":
        """The plan without what may differ within a batched product; equal ones can share one."""
        strengths: dict = dict.fromkeys(["rate", "weight_decay", *Remedies._fields], 0.0)
        return replace(self, seed=0, replicate=0, **strengths)

    def entropy(self) -> int:
        """The root of its draws. When it stops is left out, so a longer run extends a shorter."""
        return seed_from(
            *(self.seed, self.replicate, self.rate, self.width, self.weight_decay, self.output),
            *(self.targets, self.dropout_on, self.dropout_repeats),
            *(self.learning_rate, self.batch_size),
            *(self.remedies if any(self.remedies) else ()),
        )


class Draw(NamedTuple):
    """The images of one pass in order, and the key of each one's dropout mask."""

    order: np.ndarray
    keys: np.ndarray


@dataclass
class Network:
    """``state`` holds the weights and Adam's two moments, each row as ``layers`` splits it."""

    plan: Plan
    pixels: int
    classes: int
    state: np.ndarray
    losses: list[float] = field(default_factory=list)
    accuracies: list[float] = field(default_factory=list)
    stop_epoch: int = 0
    converged: bool = False
    snapshots: dict[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._entropy = self.plan.entropy()

    @classmethod
    def initial(cls, plan: Plan, pixels: int, classes: int) -> "Network":
        """Initialised as ``nn.Linear`` is: uniform within one over the root of the fan-in."""
        rng = np.random.default_rng([plan.entropy(), 0])
        shapes = ((pixels, plan.width), (plan.width, classes))
        weights = np.concatenate([rng.uniform(-1, 1, (i + 1) * o) / i**0.5 for i, o in shapes])
        state = np.zeros((3, len(weights)), np.float32)
        state[0] = weights
        return cls(plan, pixels, classes, state)

    @property
    def epoch(self) -> int:
        """How many epochs are done."""
        return len(self.losses)

    def draw_epoch(self, members: list[np.ndarray]) -> tuple[Draw, Draw]:
        """The next epoch's training pass and stop check, given each class's image indices."""
        rng = np.random.default_rng([self._entropy, self.epoch + 1])

        def with_masks(order: np.ndarray) -> Draw:
            return Draw(order, rng.integers(2**32, size=len(order), dtype=np.uint32))

        training = with_masks(rng.permutation(sum(map(len, members))))
        n = self.plan.stop_images
        sample = [rng.choice(m, n, replace=False) if 0 < n < len(m) else m for m in members]
        return training, with_masks(np.concatenate(sample))

    def finish_epoch(
        self, loss: float, outputs: np.ndarray, labels: np.ndarray, images: int
    ) -> None:
        """Takes the stop check's outputs, and keeps the weights if they are due."""
        plan = self.plan
        if plan.stop_metric == "balanced":
            accuracy = np.nanmean(balanced_accuracies(outputs, labels, plan.midpoint))
        else:
            accuracy = np.mean(outputs.argmax(axis=1) == labels)
        self.losses.append(float(loss))
        self.accuracies.append(float(accuracy))
        if self.epoch == plan.control_epoch(images):
            self.snapshots["control"] = self.state[0].copy()
        if not self.stop_epoch:
            reached = plan.epochs is None and bool(accuracy >= plan.stop_accuracy)
            if reached or self.epoch == (plan.epochs or plan.max_epochs):
                self.stop_epoch, self.converged = self.epoch, reached or plan.epochs is not None
                self.snapshots["final"] = self.state[0].copy()

    def is_done(self, images: int) -> bool:
        """Whether it has both stopped and passed the control's epoch."""
        return bool(self.stop_epoch) and self.epoch >= self.plan.control_epoch(images)

    def layers(self, flat: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The last axis as two ``[inputs + 1, outputs]`` matrices; the last row is the bias."""
        width, split = self.plan.width, (self.pixels + 1) * self.plan.width
        return (
            flat[..., :split].unflatten(-1, (self.pixels + 1, width)),
            flat[..., split:].unflatten(-1, (width + 1, self.classes)),
        )

    def module(self, snapshot: str) -> nn.Sequential:
        """A snapshot as an ordinary torch model."""
        weights: dict[str, torch.Tensor] = {}
        for name, matrix in zip(
            "02", self.layers(torch.from_numpy(self.snapshots[snapshot])), strict=True
        ):
            weights |= {
                f"{name}.weight": matrix[:-1].T.contiguous(),
                f"{name}.bias": matrix[-1].clone(),
            }
        return as_module(weights, self.plan.output)

    def dump(self) -> tuple[dict[str, np.ndarray], dict[str, int]]:
        """What ``restore`` needs."""
        curves = {"losses": np.array(self.losses), "accuracies": np.array(self.accuracies)}
        data = {"pixels": self.pixels, "classes": self.classes, "stop_epoch": self.stop_epoch}
        return {"state": self.state, **curves, **self.snapshots}, data | {
            "converged": self.converged
        }

    @classmethod
    def restore(cls, plan: Plan, arrays: dict[str, np.ndarray], data: dict) -> "Network":
        """The network as ``dump`` saw it."""
        curves = {name: arrays.pop(name).tolist() for name in ("losses", "accuracies")}
        return cls(plan, state=arrays.pop("state"), snapshots=arrays, **curves, **data)


def as_module(weights: dict[str, torch.Tensor], output: str) -> nn.Sequential:
    """A frozen torch model of these weights; ``output`` is tanh or sigmoid."""
    (width, pixels), classes = weights["0.weight"].shape, len(weights["2.bias"])
    model = nn.Sequential(
        nn.Linear(pixels, width, device="meta"),
        nn.Tanh(),
        nn.Linear(width, classes, device="meta"),
        nn.Sigmoid() if output == "sigmoid" else nn.Tanh(),
    )
    model.load_state_dict(weights, assign=True)
    return model.requires_grad_(False).eval()


@njit(nogil=True, cache=True, error_model="numpy")
def balanced_accuracies(outputs: np.ndarray, labels: np.ndarray, midpoint: float) -> np.ndarray:
    """Each output's mean of its true-positive and true-negative rates; NaN without images."""
    classes = outputs.shape[1]
    members, hits, fired = np.zeros(classes), np.zeros(classes), np.zeros(classes)
    for i in range(len(labels)):
        members[labels[i]] += 1
        hits[labels[i]] += outputs[i, labels[i]] > midpoint
        for c in range(classes):
            fired[c] += outputs[i, c] > midpoint
    return (hits / members + 1 - (fired - hits) / (len(labels) - members)) / 2
