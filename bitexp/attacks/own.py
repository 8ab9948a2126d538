"""A user's function as an attack."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from bitexp.attacks.base import Attack, BudgetedAttack, Model, labels_to_leave
from bitexp.data.randomness import sole_randomness
from bitexp.errors import InputError
from bitexp.settings.attack_functions import AttackFunction

# A function that rounds to 8 bits may overstep by this much.
_HALF_A_LEVEL = 0.5 / 255 + 1e-6


class _Logits(torch.autograd.Function):
    """The model's logits as one step of the caller's graph."""

    @staticmethod
    def forward(context: Any, pixels: Tensor, model: Model) -> Tensor:
        context.save_for_backward(pixels)
        context.model = model
        return model.logits(pixels).to(pixels, copy=True)

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        def weighted(logits: Tensor, weights: Tensor) -> Tensor:
            return (logits * weights.to(logits)).sum(dim=1)

        return context.model.gradient(*context.saved_tensors, upstream, weighted)[0], None


class PixelModule(nn.Module):
    """The model under study as a module on [0, 1] pixels. Its weights are out of reach."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model = model
        # Attack libraries find the device from the first parameter.
        self.marker = nn.Parameter(torch.empty(0, device=model.device), requires_grad=False)
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        """``[image, class]`` logits, which have a gradient by the pixels."""
        return _Logits.apply(pixels, self._model)


@dataclass(frozen=True)
class OwnAttack(Attack):
    """A function with no budget."""

    function: AttackFunction

    def perturb(
        self, model: Model, images: Tensor, labels: Tensor | None, seeds: Sequence[int]
    ) -> Tensor:
        """The function's images, checked."""
        return _run(self.function, model, images, labels, seeds)

    def parts(self) -> dict[str, Any]:
        """The function's code and all that it refers to."""
        return {"attack": self.function.digest}


@dataclass(frozen=True)
class OwnBudgetedAttack(BudgetedAttack):
    """A function that takes an epsilon."""

    function: AttackFunction

    def _perturb(
        self, model: Model, images: Tensor, labels: Tensor | None, seeds: Sequence[int]
    ) -> Tensor:
        """The function's images, checked against the budget too."""
        moved = _run(self.function, model, images, labels, seeds, epsilon=self.epsilon)
        furthest = float((moved - images).abs().max())
        if furthest > self.epsilon + _HALF_A_LEVEL:
            raise InputError(
                f"the attack {self.function} moved a pixel by {furthest:.4g}, beyond its epsilon "
                f"of {self.epsilon:.4g}; epsilon is an L-infinity budget"
            )
        return moved.clamp(images - self.epsilon, images + self.epsilon)

    def parts(self) -> dict[str, Any]:
        """The function's code and all that it refers to, and the budget."""
        return {"attack": self.function.digest, "epsilon": self.epsilon}


def _run(
    function: AttackFunction,
    model: Model,
    images: Tensor,
    labels: Tensor | None,
    seeds: Sequence[int],
    **budget: float,
) -> Tensor:
    """Calls the function on one image at a time, so that none depends on its batch mates."""
    labels = labels_to_leave(model, images, labels)
    moved = []
    with torch.inference_mode(False), torch.enable_grad():
        module = PixelModule(model)
        for image, label, seed in zip(images.split(1), labels.split(1), seeds, strict=True):
            with sole_randomness(seed, model.device):
                result = function.call(module, image.clone(), label.clone(), **budget)
            moved.append(_checked(function, result, image))
    return torch.cat(moved)


def _checked(function: AttackFunction, result: Any, image: Tensor) -> Tensor:
    def refusal(what: str) -> InputError:
        return InputError(f"the attack {function} returned {what}")

    if not isinstance(result, Tensor | np.ndarray):
        raise refusal(f"a {type(result).__name__}; return only the attacked images, as a tensor")
    moved = torch.as_tensor(result).detach()
    if moved.shape != image.shape:
        raise refusal(f"shape {tuple(moved.shape)} for images of shape {tuple(image.shape)}")
    if not moved.isfinite().all():
        raise refusal("NaN or infinity; where it fails, return the image unchanged")
    least, most = map(float, moved.to(image).aminmax())
    if least < -_HALF_A_LEVEL or most > 1 + _HALF_A_LEVEL:
        raise refusal(f"pixels from {least:.4g} to {most:.4g}; clamp them to [0, 1]")
    return moved.to(image).clamp(0, 1)
