"""The one operation of training, "advance these networks by an epoch", in its two forms.

A CPU runs each network through the sparse kernel; a GPU runs the stack as dense batched products.
Both take the same draws, so they differ only by rounding.
"""

from collections import defaultdict
from functools import cache

import numpy as np
import torch
from torch import Tensor

from bitexp.models.stack import kernel
from bitexp.models.stack.lanes import LANES
from bitexp.models.stack.network import Draw, Network
from bitexp.models.stack.rules import adam, bias_corrections, mask_draw
from bitexp.threads import parallel_map, spans


class Form:
    """Holds the training images, ``[image, pixel]`` grey levels, where the work is done."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, classes: int) -> None:
        self.labels, self.pixels, self.classes = labels, images.shape[1], classes
        self.members = [np.flatnonzero(labels == c) for c in range(classes)]

    def advance(self, networks: list[Network]) -> None:
        """Trains each network for one epoch under its own plan, and runs its stop check."""
        raise NotImplementedError


@cache
def _blocked_layout(pixels: int, width: int, classes: int) -> tuple[np.ndarray, int]:
    """Where each weight lies in the kernel's blocks, and their total size."""
    places, size = [], 0
    second_rows = kernel.padded(width + 1, kernel.UNROLL)
    for inputs, rows, outputs in (
        (pixels + 1, pixels + 1, width),
        (width + 1, second_rows, classes),
    ):
        row, unit = np.divmod(np.arange(inputs * outputs), outputs)
        places.append(size + (unit // LANES * rows + row) * LANES + unit % LANES)
        size += kernel.padded(outputs, LANES) * rows
    return np.concatenate(places), size


class SparseForm(Form):
    """Each network alone through the compiled kernel, on the pool's threads."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, classes: int) -> None:
        super().__init__(images, labels, classes)
        entries, starts = kernel.sparse_entries(images)
        self.data = kernel.SparseImages(entries, starts, labels, self.pixels, classes)

    def advance(self, networks: list[Network]) -> None:
        """Trains each network for an epoch, and runs its stop check."""
        parallel_map(self._advance, networks)

    def _advance(self, network: Network) -> None:
        plan = network.plan
        how = kernel.Pass(
            width=plan.width,
            sigmoid=plan.output == "sigmoid",
            off_target=plan.off_target,
            input_threshold=plan.threshold("input"),
            hidden_threshold=plan.threshold("hidden"),
            keep_scale=1 / (1 - plan.effective_rate),
            batch_size=plan.batch_size,
            learning_rate=plan.learning_rate,
            weight_decay=plan.weight_decay,
        )
        places, size = _blocked_layout(self.pixels, plan.width, self.classes)
        state = kernel.aligned(3 * size).reshape(3, size)
        for blocked, row in zip(state, network.state, strict=True):
            blocked[places] = row
        training, check = network.draw_epoch(self.members)
        step = network.epoch * plan.steps_per_epoch(len(self.labels))
        outputs = np.empty((len(check.order), self.classes), np.float32)
        loss = kernel.run_pass(self.data, how, state, *training, step, outputs[:0])
        if not plan.stop_with_dropout:
            how = how._replace(input_threshold=0, hidden_threshold=0)
        kernel.run_pass(self.data, how, state, *check, step, outputs)
        network.state = state.take(places, axis=1)
        network.finish_epoch(loss, outputs, self.labels[check.order], len(self.labels))


class DenseForm(Form):
    """Batched products, one for each group of networks whose plans allow it."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, classes: int, device: str) -> None:
        super().__init__(images, labels, classes)
        self.device = device
        self.images = torch.tensor(images, device=device)
        self.is_class = torch.tensor(labels[:, None] == np.arange(classes), device=device)

    def advance(self, networks: list[Network]) -> None:
        """Trains each network for an epoch, and runs its stop check."""
        groups = defaultdict(list)
        for network in networks:
            groups[network.plan.shared()].append(network)
        for group in groups.values():
            self._advance_together(group)

    def _advance_together(self, networks: list[Network]) -> None:
        plan, count = networks[0].plan, len(self.labels)
        draws = parallel_map(lambda network: network.draw_epoch(self.members), networks)
        weights, means, squares = self._tensor([n.state for n in networks]).unbind(1)
        decay = self._tensor([[n.plan.weight_decay] for n in networks]).float()
        step = self._tensor([[float(n.epoch * plan.steps_per_epoch(count))] for n in networks])
        losses = torch.zeros(len(networks), device=self.device)
        for order, keys in self._batches([training for training, _ in draws], plan.batch_size):
            with torch.enable_grad():
                outputs = self._forward(networks, weights.requires_grad_(), order, keys)
                targets = torch.where(self.is_class[order], 1.0, plan.off_target)
                errors = (outputs - targets).square().mean(dim=(1, 2))
                (gradient,) = torch.autograd.grad(errors.sum(), weights)
            step = step + 1
            first, second = (c.float() for c in bias_corrections(step))
            weights, means, squares = adam(
                weights.detach(),
                means,
                squares,
                gradient,
                decay,
                first * plan.learning_rate,
                second,
            )
            losses += errors.detach() * order.shape[1] / count
        checks = [check for _, check in draws]
        checked = [
            self._forward(networks, weights, order, keys if plan.stop_with_dropout else None)
            for order, keys in self._batches(checks, plan.batch_size)
        ]
        states = torch.stack([weights, means, squares], dim=1).cpu().numpy()
        results = zip(states, losses.tolist(), torch.cat(checked, 1).cpu().numpy(), strict=True)
        for network, check, (state, loss, outputs_) in zip(networks, checks, results, strict=True):
            network.state = state
            network.finish_epoch(loss, outputs_, self.labels[check.order], count)

    def _tensor(self, rows: list) -> Tensor:
        return torch.from_numpy(np.array(rows)).to(self.device)

    def _batches(self, draws: list[Draw], size: int) -> list[tuple[Tensor, Tensor]]:
        order = self._tensor([draw.order for draw in draws])
        keys = self._tensor([draw.keys.astype(np.int64) for draw in draws])
        return [(order[:, span], keys[:, span]) for span in spans(order.shape[1], size)]

    def _forward(
        self, networks: list[Network], weights: Tensor, order: Tensor, keys: Tensor | None
    ) -> Tensor:
        plan = networks[0].plan

        def through(values: Tensor, layer: str, matrix: Tensor) -> Tensor:
            if keys is not None and layer == plan.dropout_on:
                draws = mask_draw(
                    torch.arange(values.shape[2], device=self.device), keys[..., None]
                )
                least = self._tensor([[[n.plan.threshold(layer)]] for n in networks])
                kept = self._tensor([[[1 - n.plan.effective_rate]] for n in networks]).float()
                values = values * (draws >= least) / kept
            return torch.baddbmm(matrix[:, -1:], values, matrix[:, :-1])

        first, second = networks[0].layers(weights)
        sums = through(through(self.images[order] / 255, "input", first).tanh(), "hidden", second)
        return sums.sigmoid() if plan.output == "sigmoid" else sums.tanh()


def best_form(images: np.ndarray, labels: np.ndarray, classes: int, device: str) -> Form:
    """The faster form for the device."""
    if device == "cpu":
        return SparseForm(images, labels, classes)
    return DenseForm(images, labels, classes, device)
