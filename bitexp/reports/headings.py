"""Metrics and settings in a reader's words."""

from collections.abc import Iterable

from bitexp.analysis.convergence import CONTROL
from bitexp.records import Record
from bitexp.reports.tables import cell
from bitexp.settings.attacks import ATTACKS

_HEADINGS = {
    "robustness": "FGSM robustness",
    "strong_robustness": "strong-attack robustness",
    "h_c": "H_c",
    "test_accuracy": "balanced test accuracy",
    "smearing_shuffled": "smearing with shuffled labels",
    "zero_gradient": "images with no gradient",
    "l1_penalty": "L1 penalty",
    "p_holm": "p, Holm-corrected",
    "fiedler_accuracy": "Fiedler accuracy",
    "fiedler_train_accuracy": "Fiedler accuracy in training",
    "fiedler_chance_accuracy": "chance",
    "svm_auroc": "detection AUROC",
    "svm_accuracy": "detection accuracy",
    "svm_caught": "attacks caught",
    "latent_auroc": "embedding's AUROC",
    "adaptive_evasion_rate": "adaptive attack evades",
    "evasion_rate": "attack evades",
    "attack_success": "attack fools the model",
    "noise_success": "noise twin fools the model",
    "median_l2": "median L2",
    "train_pairs": "training pairs",
    "noise_flagged": "noise twins flagged",
    "random_noise_flagged": "random noise flagged",
    "jpeg_flagged": "JPEG flagged",
    "latent_noise_flagged": "noise twins flagged by the embedding",
    "on_front": "on the front",
    "pearson": "Pearson",
    "spearman": "Spearman",
    "cka": "CKA",
}


def attack_label(attack: str) -> str:
    """A built-in attack's initials, or a function's name as it is."""
    return attack.upper() if attack in ATTACKS else attack


def heading(name: str) -> str:
    """The words for a metric, a setting or a column. Text that is in words already stays."""
    if name in _HEADINGS or not name.isidentifier():
        return _HEADINGS.get(name, name)
    if name.startswith(CONTROL):
        return f"{heading(name.removeprefix(CONTROL))} in the control"
    first, _, rest = name.partition("_")
    if first in ATTACKS and rest:
        return f"{attack_label(first)} {heading(rest).removeprefix('FGSM ')}"
    return name.replace("_", " ")


def sentence(text: str) -> str:
    """The text with a capital and a full stop."""
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def joined(parts: Iterable[str]) -> str:
    """As in "a, b and c"."""
    *rest, last = parts
    return f"{', '.join(rest)} and {last}" if rest else last


def values_sentence(record: Record, metrics: Iterable[str]) -> str:
    """Those of the metrics that a record has, in a sentence, or else why it has none."""
    found = [(heading(n), cell(record.metrics[n])) for n in metrics if n in record.metrics]
    if not found:
        return sentence(record.notes[0] if record.notes else "nothing could be measured")
    (name, value), *others = found
    return sentence(joined([f"{name} is {value}", *map(" ".join, others)]))
