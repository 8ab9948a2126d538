"""Searching with a fast, rough form of the model, and judging with the model itself."""

from dataclasses import dataclass, field

from torch import Tensor

from bitexp.attacks.base import Attack, Model

# bfloat16 rounds a pixel by up to half a grey level, which weakens an attack on a small budget.
_LEAST_GUIDED_BUDGET = 1.999 / 255


@dataclass(frozen=True)
class Search:
    """The ``guide`` gives an attack its directions. Only the ``judge`` says that it has won."""

    judge: Model
    guide: Model

    def fools(
        self, images: Tensor, labels: Tensor, guide_logits: Tensor, counts: Tensor | None = None
    ) -> Tensor:
        """Which images fool the guide and, if the answer ``counts`` for them, the judge too."""
        fools = guide_logits.argmax(dim=1) != labels
        claims = fools.clone() if counts is None else fools & counts
        if self.guide is not self.judge:
            fools[claims] = misleads(self.judge, images, labels, claims)
        return fools


def misleads(model: Model, images: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
    """For each of the marked rows, whether the model gives the image another label."""
    if not rows.any():
        return rows[rows]
    return model.logits(images[rows], scratch=True).argmax(dim=1) != labels[rows]


@dataclass(frozen=True)
class IterativeAttack(Attack):
    """An attack of many steps. With ``search_precision`` float32, the model is its own guide."""

    search_precision: str = field(default="auto", kw_only=True)

    def search_on(self, model: Model, budget: float = 1.0) -> Search:
        """The model as judge, with its guide if the budget leaves room for one."""
        is_guided = self.search_precision == "auto" and budget >= _LEAST_GUIDED_BUDGET
        return Search(model, model.guide() if is_guided else model)
