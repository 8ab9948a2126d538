"""Whether a network gives every image the same values, which makes its measures meaningless."""

from typing import Any

from bitexp.errors import NotApplicableError

# Equal values can differ in their last digits when they come from different batches.
_ROUNDING = 1e-6
# The first few images nearly always settle it.
_IMAGES_AT_ONCE = 16


def refuse_collapsed(values: Any, what: str) -> None:
    """Raises ``NotApplicableError`` if the rows of an ``[image, node]`` array or tensor are equal.

    ``what`` names the values in the message.
    """
    tolerance = _ROUNDING * abs(values[0])
    for start in range(0, len(values), _IMAGES_AT_ONCE):
        if (abs(values[start : start + _IMAGES_AT_ONCE] - values[0]) > tolerance).any():
            return
    raise NotApplicableError(
        f"{what} are the same for every image: the network has collapsed, or the images are equal"
    )
