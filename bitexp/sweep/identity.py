"""What a sweep is: the name of its study, and the record of how it was run."""

import platform
from importlib.metadata import version

from bitexp.errors import redact
from bitexp.experiments.base import Experiment
from bitexp.records import Record
from bitexp.settings.base import SweepSettings
from bitexp.settings.recipes import PATH_SETTINGS
from bitexp.store import METHOD_VERSIONS, digest
from bitexp.version import VERSION

_LIBRARIES = ("torch", "lightning", "mlflow", "optuna", "numpy", "numba", "scikit-learn", "pillow")


def study_name(experiment: Experiment, settings: SweepSettings) -> str:
    """A digest of all that is not swept, so that more rates or k values extend the same study."""
    # A search over other ranges is another search, with its own winner.
    swept = [] if experiment.validating else [axis.setting for axis in experiment.axes.values()]
    # Paths say where things are; what they hold enters through the digests.
    left_out = {*settings.EXECUTION, *PATH_SETTINGS, *swept, "trials", "images_at_once"}
    fixed = {name: text for name, text in settings.typed().items() if name not in left_out}
    return f"{experiment.kind}-{digest(fixed, dict(experiment.digests), METHOD_VERSIONS)[:12]}"


def sweep_record(experiment: Experiment, settings: SweepSettings) -> Record:
    """The sweep's record before any work."""
    versions = {"bitexp": VERSION, "python": platform.python_version()}
    versions |= {name: version(name) for name in _LIBRARIES}
    searching = f"{settings.sampler} " if experiment.validating else ""
    # A grid has as many trials as points.
    unused = () if experiment.validating else ("trials",)
    return Record(
        name=searching + experiment.title,
        params={
            name: redact(value) for name, value in settings.typed().items() if name not in unused
        },
        tags={f"version.{name}": value for name, value in versions.items()}
        | {f"digest.{name}": value for name, value in experiment.digests.items()},
        notes=list(experiment.notes),
    )
