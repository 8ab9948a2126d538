"""Look inside neural networks through their binarised activations.

- Sweeps, logged to MLflow and Optuna: `dropout_sweep`, `training_sweep`, `fiedler_sweep`,
  `detect_sweep` and `compare_sweep`.
- One model: `analyse_model`, `BitexpCallback`, `fgsm_accuracy`, `pgd_accuracy` and
  `hessian_correlation`.
- Bits: `extract_bits`, `select_bits`, `hamming_rdm`, `fiedler_partition`, `layer_similarity` and
  `BitDetector`.
- Smearing: `relay_matrix`, `smearing` and `smearing_penalty`.
- What was logged: `load_detector`, `score_images`, `calibrate_detector` and `redraw_report`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bitexp.version import VERSION as __version__  # noqa: F401

if TYPE_CHECKING:
    from bitexp.api import SweepResult as SweepResult
    from bitexp.api import calibrate_detector as calibrate_detector
    from bitexp.api import compare_sweep as compare_sweep
    from bitexp.api import detect_sweep as detect_sweep
    from bitexp.api import dropout_sweep as dropout_sweep
    from bitexp.api import fiedler_sweep as fiedler_sweep
    from bitexp.api import load_detector as load_detector
    from bitexp.api import redraw_report as redraw_report
    from bitexp.api import score_images as score_images
    from bitexp.api import training_sweep as training_sweep
    from bitexp.bits.detector import BitDetector as BitDetector
    from bitexp.bits.fiedler import Partition as Partition
    from bitexp.bits.fiedler import fiedler_partition as fiedler_partition
    from bitexp.bits.packed import Bits as Bits
    from bitexp.bits.rdm import hamming_rdm as hamming_rdm
    from bitexp.bits.selection import select_bits as select_bits
    from bitexp.bits.similarity import layer_similarity as layer_similarity
    from bitexp.callback import BitexpCallback as BitexpCallback
    from bitexp.errors import InputError as InputError
    from bitexp.errors import NotApplicableError as NotApplicableError
    from bitexp.errors import SweepError as SweepError
    from bitexp.experiments.saved_detector import SavedDetector as SavedDetector
    from bitexp.functions.analyse import analyse_model as analyse_model
    from bitexp.functions.plain import extract_bits as extract_bits
    from bitexp.functions.plain import fgsm_accuracy as fgsm_accuracy
    from bitexp.functions.plain import hessian_correlation as hessian_correlation
    from bitexp.functions.plain import pgd_accuracy as pgd_accuracy
    from bitexp.models.stack.remedies import smearing_penalty as smearing_penalty
    from bitexp.modularity.relay import relay_matrix as relay_matrix
    from bitexp.modularity.smearing import smearing as smearing
    from bitexp.records import Record as Record
    from bitexp.settings.measures import AnalysisOptions as AnalysisOptions

# Names load on first use: importing the package must not import torch or MLflow.
_HOMES = {
    "AnalysisOptions": "settings.measures",
    "BitDetector": "bits.detector",
    "BitexpCallback": "callback",
    "Bits": "bits.packed",
    "InputError": "errors",
    "NotApplicableError": "errors",
    "Partition": "bits.fiedler",
    "Record": "records",
    "SavedDetector": "experiments.saved_detector",
    "SweepError": "errors",
    "SweepResult": "api",
    "analyse_model": "functions.analyse",
    "calibrate_detector": "api",
    "compare_sweep": "api",
    "detect_sweep": "api",
    "dropout_sweep": "api",
    "extract_bits": "functions.plain",
    "fgsm_accuracy": "functions.plain",
    "fiedler_partition": "bits.fiedler",
    "fiedler_sweep": "api",
    "hamming_rdm": "bits.rdm",
    "hessian_correlation": "functions.plain",
    "layer_similarity": "bits.similarity",
    "load_detector": "api",
    "pgd_accuracy": "functions.plain",
    "redraw_report": "api",
    "relay_matrix": "modularity.relay",
    "score_images": "api",
    "select_bits": "bits.selection",
    "smearing": "modularity.smearing",
    "smearing_penalty": "models.stack.remedies",
    "training_sweep": "api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bitexp' has no attribute {name!r}")
    return getattr(import_module(f"bitexp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
