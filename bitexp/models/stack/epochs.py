"""The one operation of training, "advance these networks by an epoch", in its two forms.

A CPU runs each network through the sparse kernel; a GPU runs the stack as dense batched products.
Both take the same draws, so they differ only by rounding.
"""

from collections import defaultdict
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from bitexp.models.batches import Batches, room_for_a_batch
from bitexp.models.stack import kernel
from bitexp.models.stack.compiling import aligned, padded
from bitexp.models.stack.lanes import LANES
from bitexp.models.stack.masks import kept_units
from bitexp.models.stack.network import Draw, Network, Plan
from bitexp.models.stack.remedies import smearing_penalty
from bitexp.models.stack.rules import adam, attacked_count, bias_corrections
from bitexp.threads import parallel_map, spans

# Enough to keep a GPU busy. More networks than fit in this take turns.
_MOST_BYTES = 2**31
# For each value of a batch: its level, its float and its mask, and an attack's three more floats.
_BYTES_A_VALUE = 1 + 4 + 1 + 12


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
    second_rows = padded(width + 1, kernel.UNROLL)
    for inputs, rows, outputs in (
        (pixels + 1, pixels + 1, width),
        (width + 1, second_rows, classes),
    ):
        row, unit = np.divmod(np.arange(inputs * outputs), outputs)
        places.append(size + (unit // LANES * rows + row) * LANES + unit % LANES)
        size += padded(outputs, LANES) * rows
    return np.concatenate(places), size


class SparseForm(Form):
    """Each network alone through the compiled kernel, on the pool's threads."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, classes: int) -> None:
        super().__init__(images, labels, classes)
        entries, starts = kernel.sparse_entries(images)
        self.data = kernel.SparseImages(images, entries, starts, labels, self.pixels, classes)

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
        state = aligned(3 * size).reshape(3, size)
        for blocked, row in zip(state, network.state, strict=True):
            blocked[places] = row
        training, check = network.draw_epoch(self.members)
        step = network.epoch * plan.steps_per_epoch(len(self.labels))
        outputs = np.empty((len(check.order), self.classes), np.float32)
        remedies = plan.remedies if any(plan.remedies) else None
        loss = kernel.run_pass(self.data, how, remedies, state, *training, step, outputs[:0])
        if not plan.stop_with_dropout:
            how = how._replace(input_threshold=0, hidden_threshold=0)
        kernel.run_pass(self.data, how, None, state, *check, step, outputs)
        network.state = state.take(places, axis=1)
        network.finish_epoch(loss, outputs, self.labels[check.order], len(self.labels))


class DenseForm(Form):
    """Batched products, one for each group of networks whose plans allow it."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, classes: int, device: str) -> None:
        super().__init__(images, labels, classes)
        self.device = device
        self.images = torch.tensor(images, device=device)
        self.image_labels = torch.tensor(labels, device=device)
        self.is_class = torch.tensor(labels[:, None] == np.arange(classes), device=device)
        self._turns: dict[Plan, Batches] = {}

    def advance(self, networks: list[Network]) -> None:
        """Trains each network for an epoch, and runs its stop check."""
        groups = defaultdict(list)
        for network in networks:
            groups[network.plan.shared()].append(network)
        for plan, group in groups.items():
            if plan not in self._turns:
                self._turns[plan] = Batches(self._fitting(plan), self.images.device, "network")
            advance = partial(self._advance_together, group)
            self._turns[plan].run(advance, len(group), lambda _: None)

    def _fitting(self, plan: Plan) -> int:
        """How many networks fit in memory at once."""
        values = min(plan.batch_size, len(self.labels)) * (self.pixels + plan.width + self.classes)
        room = min(_MOST_BYTES, room_for_a_batch(self.images.device))
        return max(1, room // (values * _BYTES_A_VALUE))

    def _advance_together(self, group: list[Network], turn: slice) -> None:
        """No network changes until all the device's work is done, so a turn can be tried again."""
        networks = group[turn]
        plan, count = networks[0].plan, len(self.labels)
        draws = parallel_map(lambda network: network.draw_epoch(self.members), networks)
        weights, means, squares = self._tensor([n.state for n in networks]).unbind(1)
        decay = self._tensor([[n.plan.weight_decay] for n in networks]).float()
        step = self._tensor([[float(n.epoch * plan.steps_per_epoch(count))] for n in networks])
        losses = torch.zeros(len(networks), device=self.device)
        for order, keys in self._batches([training for training, _ in draws], plan.batch_size):
            gradient, errors = self._gradient(networks, weights, order, keys)
            step = step + 1
            first, second = (c.float() for c in bias_corrections(step))
            weights, means, squares = adam(
                weights,
                means,
                squares,
                gradient,
                decay,
                first * plan.learning_rate,
                second,
            )
            losses += errors * order.shape[1] / count
        checks = [check for _, check in draws]
        checked = [
            self._forward(
                networks,
                weights,
                self.images[order] / 255,
                self._mask(networks, keys) if plan.stop_with_dropout else None,
            )[1]
            for order, keys in self._batches(checks, plan.batch_size)
        ]
        states = torch.stack([weights, means, squares], dim=1).cpu().numpy()
        results = zip(states, losses.tolist(), torch.cat(checked, 1).cpu().numpy(), strict=True)
        for network, check, (state, loss, outputs_) in zip(networks, checks, results, strict=True):
            network.state = state
            network.finish_epoch(loss, outputs_, self.labels[check.order], count)

    @torch.enable_grad()
    def _gradient(
        self, networks: list[Network], weights: Tensor, order: Tensor, keys: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each network's gradient of its loss on its batch, and its mean squared error."""
        epsilons, l1, smearing = np.array([n.plan.remedies for n in networks], np.float32).T
        targets = torch.where(self.is_class[order], 1.0, networks[0].plan.off_target)

        def errors_of(outputs: Tensor) -> Tensor:
            return (outputs - targets).square().mean(dim=(1, 2))

        images, mask = self.images[order] / 255, self._mask(networks, keys)
        if epsilons.any():
            _, outputs = self._forward(networks, weights, images.requires_grad_(), mask)
            (slopes,) = torch.autograd.grad(errors_of(outputs).sum(), images)
            slopes[:, attacked_count(order.shape[1]) :] = 0
            sizes = self._tensor(epsilons)[:, None, None]
            images = slopes.sign_().mul_(sizes).add_(images.detach()).clamp_(0, 1)
        weights = weights.detach().requires_grad_()
        hidden, outputs = self._forward(networks, weights, images, mask)
        losses = errors = errors_of(outputs)
        if l1.any():
            input_weights = networks[0].layers(weights)[0][:, :-1]
            losses = losses + self._tensor(l1) * input_weights.abs().sum(dim=(1, 2))
        if smearing.any():
            penalties = smearing_penalty(hidden, self.image_labels[order])
            losses = losses + self._tensor(smearing) * penalties
        return torch.autograd.grad(losses.sum(), weights)[0], errors.detach()

    def _tensor(self, rows: list | np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(rows)).to(self.device)

    def _batches(self, draws: list[Draw], size: int) -> list[tuple[Tensor, Tensor]]:
        order = self._tensor([draw.order for draw in draws])
        keys = self._tensor([draw.keys.view(np.int32) for draw in draws])
        return [(order[:, span], keys[:, span]) for span in spans(order.shape[1], size)]

    def _mask(self, networks: list[Network], keys: Tensor) -> Tensor | None:
        """The units that dropout keeps, if it drops any."""
        plan = networks[0].plan
        thresholds = [network.plan.threshold(plan.dropout_on) for network in networks]
        units = self.pixels if plan.dropout_on == "input" else plan.width
        return kept_units(keys, torch.tensor(thresholds), units) if any(thresholds) else None

    def _forward(
        self, networks: list[Network], weights: Tensor, images: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The hidden values as the second layer gets them, and the outputs.

        Images that need no gradient are overwritten.
        """
        plan = networks[0].plan

        def dropped(values: Tensor, layer: str) -> Tensor:
            if mask is None or layer != plan.dropout_on:
                return values
            kept = self._tensor([[[1 - n.plan.effective_rate]] for n in networks]).float()
            return (values * mask if values.requires_grad else values.mul_(mask)).div_(kept)

        def through(values: Tensor, matrix: Tensor) -> Tensor:
            return torch.baddbmm(matrix[:, -1:], values, matrix[:, :-1])

        first, second = networks[0].layers(weights)
        hidden = dropped(through(dropped(images, "input"), first).tanh(), "hidden")
        sums = through(hidden, second)
        return hidden, sums.sigmoid() if plan.output == "sigmoid" else sums.tanh()


def best_form(images: np.ndarray, labels: np.ndarray, classes: int, device: str) -> Form:
    """The faster form for the device."""
    if device == "cpu":
        return SparseForm(images, labels, classes)
    return DenseForm(images, labels, classes, device)
