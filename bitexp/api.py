"""Sweeps, reports and detectors from Python."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import optuna
import pandas as pd

from bitexp.detector_runs import log_recalibrated, logged_detector
from bitexp.errors import InputError
from bitexp.registry import EXPERIMENTS
from bitexp.reports.figure_files import draw_figures
from bitexp.reports.publish import build_report, write_report
from bitexp.reports.results import results_table
from bitexp.settings import keywords
from bitexp.settings.recipes import with_recipe
from bitexp.sweep.driver import run_sweep
from bitexp.sweep.study import quiet_optuna
from bitexp.tracking.environment import BRIEF_MLFLOW
from bitexp.tracking.location import Location
from bitexp.tracking.logged_records import read_sweep
from bitexp.tracking.runs import log_files

if TYPE_CHECKING:
    from bitexp.experiments.saved_detector import SavedDetector


class _Results(NamedTuple):
    table: pd.DataFrame
    study: optuna.Study
    run_id: str


class SweepResult(_Results):
    """What a sweep returns. It unpacks as ``table, study, run_id``.

    ``table`` has a row for each trial, ``study`` is Optuna's, and ``run_id`` is the sweep's MLflow
    run. A notebook shows its findings, its main figure and its trials.
    """

    _overview: str | None = None

    def _repr_html_(self) -> str | None:
        return self._overview


def _sweep(kind: str, settings: Mapping[str, Any]) -> SweepResult:
    outcome = run_sweep(kind, EXPERIMENTS[kind].settings.parse(with_recipe(kind, settings)))
    table = pd.DataFrame(results_table(outcome.sweep))
    result = SweepResult(table, outcome.study, outcome.sweep.run_id)
    result._overview = outcome.overview
    return result


def dropout_sweep(**settings: Unpack[keywords.DropoutKeywords]) -> SweepResult:
    """Runs ``bitexp dropout``. Keywords are its flags, with underscores."""
    return _sweep("dropout", settings)


def fiedler_sweep(**settings: Unpack[keywords.FiedlerKeywords]) -> SweepResult:
    """Runs ``bitexp fiedler``. Keywords are its flags, with underscores."""
    return _sweep("fiedler", settings)


def detect_sweep(**settings: Unpack[keywords.DetectKeywords]) -> SweepResult:
    """Runs ``bitexp detect``. Keywords are its flags, with underscores."""
    return _sweep("detect", settings)


def compare_sweep(**settings: Unpack[keywords.CompareKeywords]) -> SweepResult:
    """Runs ``bitexp compare``. ``models`` is a list of names or modules, or a dict of them."""
    return _sweep("compare", settings)


def training_sweep(
    build: Callable[..., Any] | str | None = None,
    train: Any = None,
    test: Any = None,
    **settings: Unpack[keywords.TrainKeywords],
) -> SweepResult:
    """Runs ``bitexp train``. Keywords are its other flags, with underscores.

    ``build(**point)`` returns a fresh LightningModule for each point of ``axes``, a dictionary of
    names and values. ``train`` and ``test`` are data sets of (image, label), loaders, or pairs of
    arrays. Without ``test``, ``train`` may be a LightningDataModule or a name; data that has no
    split of its own gets a seeded one.
    """
    given = {"module": build, "data": train if test is None else (train, test)}
    return _sweep("train", {**settings, **{k: v for k, v in given.items() if v is not None}})


@BRIEF_MLFLOW
def redraw_report(run_id: str, folder: str | Path | None = None) -> None:
    """Draws a sweep's report again from MLflow alone, onto its run or into a folder."""
    location = Location.current()
    client = location.open()
    if folder is None:
        location.require_writable()
    if folder and Path(folder).is_file():
        raise InputError(f"{folder} is a file; give a folder")
    with quiet_optuna():
        report = build_report(read_sweep(client, run_id))
        write = partial(write_report, report, draw_figures(report.sections))
    if folder is None:
        log_files(client, run_id, write)
    else:
        Path(folder).mkdir(parents=True, exist_ok=True)
        write(Path(folder))


def load_detector(
    run_id: str, *, weights: keywords.File | None = None, device: str = "auto", model: Any = None
) -> "SavedDetector":
    """The detector of a ``detect`` trial, of a sweep's best trial, or at an MLflow model URI.

    ``weights`` is for a weights file that has moved since. ``model`` is for a detector that was
    fitted on a live module, or whose model has moved.
    """
    from bitexp.experiments.saved_detector import SavedDetector

    with BRIEF_MLFLOW, logged_detector(run_id) as (record, _):
        return SavedDetector(record, weights, device, model)


def score_images(
    run_id: str, images: Any, **options: Unpack[keywords.DetectorKeywords]
) -> pd.DataFrame:
    """Scores files, folders, pictures or arrays. Options are ``load_detector``'s."""
    return load_detector(run_id, **options).score(images)


def calibrate_detector(
    run_id: str,
    images: Any,
    *,
    false_positive_rate: float | None = None,
    **options: Unpack[keywords.DetectorKeywords],
) -> str:
    """Sets a logged detector's threshold on clean images, and returns the id of a new run for it.

    The rate is by default the one that it had, or 0.05. Options are ``load_detector``'s.
    """
    from bitexp.experiments.saved_detector import SavedDetector

    with BRIEF_MLFLOW, logged_detector(run_id) as (record, model_folder):
        detector = SavedDetector(record, **options).recalibrated(images, false_positive_rate)
        return log_recalibrated(record, detector.record(), model_folder)
