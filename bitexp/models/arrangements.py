"""The orders in which a model may want the axes of its images."""

from collections.abc import Callable

from torch import Tensor, nn

Arrangement = Callable[[Tensor], Tensor]


def arrangements(network: nn.Module, example: Tensor) -> list[Arrangement]:
    """The ways to give a network images like the example, the likeliest first."""
    found: list[Arrangement] = [lambda images: images]
    if example.ndim == 4 and example.shape[3] <= 4:
        found.append(to_channels_first)
    if example.ndim == 3:
        found.append(lambda images: images[:, None])
    # A linear layer over whole images takes them as rows.
    row = (example[0].numel(),)
    if example.ndim > 2 and any(weight.shape[1:] == row for weight in network.parameters()):
        found.append(lambda images: images.flatten(1))
    if example.ndim == 4 and example.shape[1] <= 4:
        found.append(lambda images: images.permute(0, 2, 3, 1))
    if example.ndim == 4 and example.shape[1] == 1:
        found.append(lambda images: images[:, 0])
    return found


def to_channels_first(images: Tensor) -> Tensor:
    """From ``[image, row, column, channel]``."""
    return images.permute(0, 3, 1, 2)
