"""Settings of a detector, wherever it is fitted."""

from typing import Annotated, Literal

from pydantic import Field

from bitexp.settings.base import Settings
from bitexp.settings.values import Number

Features = Literal["selected", "stability"]
FalsePositiveRate = Annotated[Number, Field(gt=0, le=0.5)]


class DetectorSettings(Settings):
    """What a detector learns to pass, and where its threshold lies."""

    negatives: Literal["clean+harmless", "clean+noise", "clean"] = "clean+harmless"
    """What it learns to pass: also noise, blur and JPEG; or also the attacks' noise twins."""
    threshold: Literal["calibrated", "paper"] = "calibrated"
    """paper keeps the SVM's own threshold for selected bits, and fits on every training image."""
    false_positive_rate: FalsePositiveRate = 0.05
    """The share of clean images to flag. It is set on images that are held out from fitting."""

    def rate_for(self, features: str) -> float | None:
        """The rate to calibrate for. Only selected bits have a threshold without one."""
        is_papers = self.threshold == "paper" and features == "selected"
        return None if is_papers else self.false_positive_rate
