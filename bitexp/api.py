"""Sweeps, reports and detectors from Python."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import optuna
import pandas as pd

from bitexp.detector_runs import log_recalibrated, logged_detector
from bitexp.errors import InputError
from bitexp.registry import EXPERIMENTS
from bitexp.reports.publish import build_report, write_report
from bitexp.reports.results import results_table
from bitexp.settings.recipes import with_recipe
from bitexp.sweep.driver import run_sweep
from bitexp.sweep.study import quiet_optuna
from bitexp.tracking.location import Location
from bitexp.tracking.logged_records import read_sweep
from bitexp.tracking.runs import log_files

if TYPE_CHECKING:
    from bitexp.experiments.saved_detector import SavedDetector


class SweepResult(NamedTuple):
    """A row for each trial, the Optuna study, and the id of the sweep's MLflow run."""

    table: pd.DataFrame
    study: optuna.Study
    run_id: str


def _sweep(kind: str, settings: dict[str, Any]) -> SweepResult:
    outcome = run_sweep(kind, EXPERIMENTS[kind].settings.parse(with_recipe(kind, settings)))
    return SweepResult(
        pd.DataFrame(results_table(outcome.sweep)), outcome.study, outcome.sweep.run_id
    )


def dropout_sweep(**settings: Any) -> SweepResult:
    """Runs ``bitexp dropout``. Keywords are its flags, with underscores."""
    return _sweep("dropout", settings)


def fiedler_sweep(**settings: Any) -> SweepResult:
    """Runs ``bitexp fiedler``. Keywords are its flags, with underscores."""
    return _sweep("fiedler", settings)


def detect_sweep(**settings: Any) -> SweepResult:
    """Runs ``bitexp detect``. Keywords are its flags, with underscores."""
    return _sweep("detect", settings)


def compare_sweep(**settings: Any) -> SweepResult:
    """Runs ``bitexp compare``. ``models`` is a list of names or modules, or a dict of them."""
    return _sweep("compare", settings)


def training_sweep(
    build: Callable[..., Any] | str | None = None,
    train: Any = None,
    test: Any = None,
    **settings: Any,
) -> SweepResult:
    """Runs ``bitexp train``. Keywords are its other flags, with underscores.

    ``build(**point)`` returns a fresh LightningModule for each point of ``axes``, a dictionary of
    names and values. ``train`` and ``test`` are data sets of (image, label), loaders, or pairs of
    arrays. Without ``test``, ``train`` may be a LightningDataModule or a name; data that has no
    split of its own gets a seeded one.
    """
    given = {"module": build, "data": train if test is None else (train, test)}
    return _sweep("train", settings | {k: v for k, v in given.items() if v is not None})


def redraw_report(run_id: str, folder: str | Path | None = None) -> None:
    """Draws a sweep's report again from MLflow alone, onto its run or into a folder."""
    client = Location.current().open()
    if folder and Path(folder).is_file():
        raise InputError(f"{folder} is a file; give a folder")
    with quiet_optuna():
        report = build_report(read_sweep(client, run_id))
    if folder is None:
        log_files(client, run_id, partial(write_report, report))
    else:
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_report(report, Path(folder))


def load_detector(
    run_id: str, *, weights: str | Path | None = None, device: str = "auto", model: Any = None
) -> "SavedDetector":
    """The detector of a ``detect`` trial, of a sweep's best trial, or at an MLflow model URI.

    ``weights`` is for a weights file that has moved since. ``model`` is for a detector that was
    fitted on a live module, or whose model has moved.
    """
    from bitexp.experiments.saved_detector import SavedDetector

    with logged_detector(run_id) as (record, _):
        return SavedDetector(record, weights, device, model)


def score_images(run_id: str, images: Any, **options: Any) -> pd.DataFrame:
    """Scores files, folders, pictures or arrays. Options are ``load_detector``'s."""
    return load_detector(run_id, **options).score(images)


def calibrate_detector(
    run_id: str, images: Any, *, false_positive_rate: float | None = None, **options: Any
) -> str:
    """Sets a logged detector's threshold on clean images, and returns the id of a new run for it.

    The rate is by default the one that it had, or 0.05. Options are ``load_detector``'s.
    """
    from bitexp.experiments.saved_detector import SavedDetector

    with logged_detector(run_id) as (record, model_folder):
        detector = SavedDetector(record, **options).recalibrated(images, false_positive_rate)
        return log_recalibrated(record, detector.record(), model_folder)
