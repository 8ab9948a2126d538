"""What all attacks share: the loss, the seeds, 8-bit rounding, and the one entry point."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from bitexp.data.scaling import to_levels
from bitexp.errors import InputError
from bitexp.store import digest_bytes, seed_from

Loss = Callable[[Tensor, Tensor], Tensor]


class Model(Protocol):
    """What an attack needs of the model under study, which takes pixels in [0, 1]."""

    device: torch.device

    def logits(self, pixels: Tensor, *, scratch: bool = False) -> Tensor:
        """``[image, class]``. With ``scratch``, the pixels may be overwritten."""

    def gradient(self, pixels: Tensor, labels: Tensor | None, loss: Loss) -> tuple[Tensor, Tensor]:
        """Each image's gradient of its own loss, and the logits."""

    def guide(self) -> "Model":
        """A faster and rougher form of the model, or the model itself."""


@dataclass(frozen=True)
class Attack(ABC):
    """Settings only. An image's result depends on its own seed, never on its batch mates."""

    @abstractmethod
    def perturb(
        self, model: Model, images: Tensor, labels: Tensor | None, seeds: Sequence[int]
    ) -> Tensor:
        """Moves [0, 1] images away from their labels, by default the model's own predictions.

        An image for which the attack found nothing comes back as NaN.
        """

    def parts(self) -> dict[str, Any]:
        """What decides its images, for a key."""
        return {"attack": type(self).__name__, **asdict(self)}

    @property
    def stored_form(self) -> "Attack":
        """The attack whose images are kept, if those of several can be derived from one's."""
        return self

    def derive(self, clean: Tensor, stored: Tensor) -> Tensor:
        """This attack's 8-bit images, from those of its ``stored_form``."""
        return stored


@dataclass(frozen=True)
class BudgetedAttack(Attack):
    """An attack that moves no pixel by more than ``epsilon``."""

    epsilon: float

    def perturb(
        self, model: Model, images: Tensor, labels: Tensor | None, seeds: Sequence[int]
    ) -> Tensor:
        """With no budget, the images as they are."""
        return self._perturb(model, images, labels, seeds) if self.epsilon else images

    @abstractmethod
    def _perturb(
        self, model: Model, images: Tensor, labels: Tensor | None, seeds: Sequence[int]
    ) -> Tensor:
        """The attack itself, with a budget above zero."""

    def withstanding(
        self, model: Model, images: Tensor, labels: Tensor, seeds: Sequence[int]
    ) -> Tensor:
        """The rows that keep their label."""
        logits = model.logits(self.perturb(model, images, labels, seeds))
        return (logits.argmax(dim=1) == labels).nonzero()[:, 0]


@dataclass(frozen=True)
class Attacked:
    """8-bit images. Where ``found`` is false the attack failed, and the image is the clean one."""

    images: Tensor
    found: Tensor


def run_attack(attack: Attack, model: Model, images: Tensor, seeds: Sequence[int]) -> Attacked:
    """Attacks 8-bit images, away from the model's predictions, and rounds the result."""
    if images.dtype != torch.uint8:
        raise InputError(f"attacks take 8-bit images, got {images.dtype}")
    moved = attack.perturb(model, images.to(model.device) / 255, None, seeds).cpu()
    found = ~moved.flatten(1).isnan().any(dim=1)
    attacked = to_levels(moved.nan_to_num())
    attacked[~found] = images[~found]
    return Attacked(attacked, found)


def labels_to_leave(model: Model, images: Tensor, labels: Tensor | None) -> Tensor:
    """The labels if there are any, and else the model's own predictions."""
    return model.logits(images).argmax(dim=1) if labels is None else labels


def image_seeds(pixels: Tensor, seed: int, purpose: str) -> list[int]:
    """A seed for each image that follows from what it shows, whatever file or row it came from."""
    levels = to_levels(pixels).cpu().contiguous().numpy()
    return [seed_from(seed, digest_bytes(image), purpose) for image in levels]


def grey_levels(epsilon: float) -> int:
    """The budget that 8-bit images can carry."""
    levels = math.floor(255 * epsilon + 1e-6)
    if epsilon > 0 and not levels:
        raise InputError(f"epsilon {epsilon:g} is below one grey level; use 0, or 1/255 or more")
    return levels


def log_odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    """log((1 - p) / p) of the label, whose gradient is a positive multiple of the cross-entropy's.

    The cross-entropy's own gradient points the wrong way once p rounds to 1.
    """
    others = logits.scatter(1, labels[:, None], -torch.inf).logsumexp(dim=1)
    return others + minus_output(logits, labels)


def minus_output(logits: Tensor, labels: Tensor) -> Tensor:
    """The dropout paper's loss: minus the label's own output."""
    return -logits.gather(1, labels[:, None])[:, 0]


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """By how much the label leads the best other class."""
    own = logits.gather(1, labels[:, None])[:, 0]
    return own - logits.scatter(1, labels[:, None], -torch.inf).amax(dim=1)


LOSSES: dict[str, Loss] = {"cross_entropy": log_odds_against, "output": minus_output}


def by_image(values: Tensor, images: Tensor) -> Tensor:
    """A value for each image, shaped to broadcast over its pixels."""
    return values.view(-1, *[1] * (images.ndim - 1))


def l2_norms(images: Tensor) -> Tensor:
    """Each image's Euclidean length."""
    return images.flatten(1).norm(dim=1)


def uniform_noise(like: Tensor, seeds: Sequence[int]) -> Tensor:
    """Draws from [-1, 1), each image's from its own seed."""
    draws = [np.random.default_rng(seed).random(like.shape[1:], np.float32) for seed in seeds]
    return torch.from_numpy(np.stack(draws) * 2 - 1).to(like.device)


def matched_noise(clean: Tensor, attacked: Tensor, seeds: Sequence[int]) -> Tensor:
    """The control: the attack's own 8-bit perturbation with random signs, clipped."""
    signs = torch.where(uniform_noise(clean, seeds) < 0, -1, 1).short()
    return (clean + (attacked.short() - clean) * signs).clamp(0, 255).to(torch.uint8)
