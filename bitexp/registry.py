"""The experiments. Their code is named, not imported, so that listing them loads nothing heavy."""

from dataclasses import dataclass

from bitexp.settings.base import SweepSettings
from bitexp.settings.dropout import DropoutSettings
from bitexp.settings.images import CompareSettings, DetectSettings, FiedlerSettings
from bitexp.settings.train import TrainSettings


@dataclass(frozen=True)
class Registration:
    """An experiment's settings, its ``Experiment`` class and its report module.

    ``trial_files`` adds to the files of each trial's run, and to the sweep's for its best trial.
    """

    settings: type[SweepSettings]
    experiment: str
    reporter: str
    trial_files: str | None = None


EXPERIMENTS = {
    "dropout": Registration(
        DropoutSettings, "bitexp.experiments.dropout:Dropout", "bitexp.reports.dropout"
    ),
    "fiedler": Registration(
        FiedlerSettings, "bitexp.experiments.fiedler:Fiedler", "bitexp.reports.fiedler"
    ),
    "detect": Registration(
        DetectSettings,
        "bitexp.experiments.detect:Detect",
        "bitexp.reports.detect",
        "bitexp.serving:write_trial_model",
    ),
    "compare": Registration(
        CompareSettings, "bitexp.experiments.compare:Compare", "bitexp.reports.compare"
    ),
    "train": Registration(TrainSettings, "bitexp.experiments.train:Train", "bitexp.reports.train"),
}
