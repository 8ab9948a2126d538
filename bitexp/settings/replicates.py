"""What the sweeps that train networks share."""

from typing import Annotated

from pydantic import Field

from bitexp.settings.base import SweepSettings
from bitexp.settings.values import Count


class ReplicateSettings(SweepSettings):
    """Each trial is several independent networks, which face FGSM and a strong attack."""

    replicates: Annotated[Count, Field(le=10_000)] = 10
    """Independent networks for each trial."""
    strong_steps: Count = 20
    """Steps of APGD in the strong attack, which takes the worse of it and FGSM for each image."""
    strong_images: Count = 2000
    """How many test images APGD attacks, at most."""
