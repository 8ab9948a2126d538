"""Settings that say how pixels become a model's inputs."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from bitexp.settings.base import Settings
from bitexp.settings.values import Count, Names, Number, Numbers, Text

_MOST_PIXELS_A_SIDE = 4096


def _for_unit_pixels(values: tuple[float, ...]) -> tuple[float, ...]:
    if max(values) > 1:
        scaled = ",".join(f"{value / 255:.4g}" for value in values)
        raise ValueError(f"it is for pixels in [0, 1]; on a scale of 0 to 255, this is {scaled}")
    return values


def _sides(value: Any) -> Any:
    return (
        re.sub(r"\s*[xX\N{MULTIPLICATION SIGN}]\s*", ",", value)
        if isinstance(value, str)
        else value
    )


Mean = Annotated[Numbers[Number], AfterValidator(_for_unit_pixels)] | None
Std = Annotated[Numbers[Annotated[Number, Field(gt=0)]], AfterValidator(_for_unit_pixels)] | None
Side = Annotated[Count, Field(le=_MOST_PIXELS_A_SIDE)]
Size = Annotated[Numbers[Side], Field(max_length=2), BeforeValidator(_sides)] | None


class Normalisation(Settings):
    """A mean and a deviation, for all channels or for each."""

    mean: Mean = None
    """The mean that is taken from [0, 1] pixels for the model, one value a channel."""
    std: Std = None
    """The deviation by which they are then divided, one value a channel."""

    @model_validator(mode="after")
    def _same_channels(self) -> Self:
        if len({len(values) for values in (self.mean, self.std) if values} - {1}) > 1:
            raise ValueError("mean and std need the same number of values, one for each channel")
        return self


class InputOptions(Normalisation):
    """How images reach a model."""

    images_at_once: Count | None = None
    """The model's batch size, by default from its size and the free memory. Halved if too large."""


class PreprocessingSettings(Normalisation):
    """What a model's source may not say, or what should replace it."""

    weights: Names[Text] = ()
    """Files of weights to compare: safetensors, state dicts or Lightning checkpoints."""
    size: Size = None
    """The side of the model's input, or its height and width as in 288x384."""
    resize: Side | None = None
    """The short side to which images are resized before the centre crop."""

    @property
    def height_and_width(self) -> tuple[int, int] | None:
        """``size`` as both sides."""
        return (self.size[0], self.size[-1]) if self.size else None
