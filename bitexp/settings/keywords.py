"""The settings as editors and type checkers see them. A test holds these to the settings classes.

A list may also be one value, or text as a flag takes it, such as ``"0,0.1"`` or ``"0..0.3"``.
"""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any, Literal, TypedDict

from bitexp.settings.attacks import SearchPrecision
from bitexp.settings.detectors import Features
from bitexp.settings.measures import Laplacian
from bitexp.settings.objectives import Direction

Numbers = float | str | Iterable[float | str]
Counts = int | str | Iterable[int | str]
Texts = str | Iterable[str]
File = str | PathLike[str]
Attacks = str | Callable[..., Any] | Iterable[str | Callable[..., Any]]


class _Sweep(TypedDict, total=False):
    config: File
    sampler: Literal["grid", "tpe"]
    trials: int
    objective: str
    direction: Direction
    objectives: Texts
    directions: Texts
    device: str
    threads: int
    scheduler: str
    cache: File
    experiment_name: str
    quiet: bool


class _Seeded(TypedDict, total=False):
    seed: int


class _Normalisation(TypedDict, total=False):
    mean: Numbers | None
    std: Numbers | None


class _Batching(TypedDict, total=False):
    images_per_class: int | None
    images_at_once: int | None


class _Images(_Sweep, _Seeded, _Normalisation, _Batching, total=False):
    data: Any
    labels: File
    drop_duplicates: bool
    precision: Literal["float32", "bfloat16"]
    weights: File | Iterable[File]
    size: Counts
    resize: int


class _Attacks(TypedDict, total=False):
    attacks: Attacks
    epsilons: Numbers
    pgd_steps: int
    apgd_steps: int
    cw_rounds: int
    cw_steps: int
    ddn_steps: int
    search_precision: SearchPrecision
    negatives: Literal["clean+harmless", "clean+noise", "clean"]
    threshold: Literal["calibrated", "paper"]
    false_positive_rate: float


class _Smearing(TypedDict, total=False):
    measures: Texts
    relay_layer: str | int
    units: int


class _Measures(_Attacks, _Smearing, total=False):
    class_names: Any
    groups: Any
    class_pairs: int | None
    layers: Counts
    k: int
    features: Features
    laplacian: Laplacian


class _Replicates(_Sweep, _Seeded, total=False):
    replicates: int
    epochs: int | None
    batch_size: int
    strong_steps: int
    strong_images: int


class AnalysisKeywords(_Measures, _Seeded, _Normalisation, _Batching, total=False):
    """The options of ``analyse_model`` and of the callback."""

    input_shape: Counts
    pixel_range: tuple[float, float]
    test_rows: Any


class DropoutKeywords(_Replicates, total=False):
    """The settings of ``dropout_sweep``."""

    data: File
    rates: Numbers
    widths: Counts
    weight_decays: Numbers
    adversarial_epsilons: Numbers
    l1_penalties: Numbers
    smearing_penalties: Numbers
    protocol: Literal["published", "described"]
    output: Literal["tanh", "sigmoid"]
    targets: Literal["signed", "binary"]
    dropout_on: Literal["input", "hidden"]
    dropout_repeats: int
    stop_metric: Literal["balanced", "top1"]
    stop_with_dropout: bool
    stop_images: int
    relay_measure: Literal["mutual", "coinformation"]
    relay_matrix: Literal["accumulated", "removal"]
    smearing_form: Literal["column", "pairwise"]
    stop_accuracy: float
    max_epochs: int
    control_steps: int
    learning_rate: float
    fgsm_epsilons: Numbers
    fgsm_loss: Literal["output", "cross_entropy"]


class TrainKeywords(_Replicates, _Normalisation, _Smearing, total=False):
    """The settings of ``training_sweep``."""

    data: Any
    module: str | Callable[..., Any]
    axes: str | Mapping[str, Any]
    size: Counts
    channels: Literal[1, 3]
    loader_workers: int
    pixel_range: tuple[float, float]
    epsilons: Numbers


class FiedlerKeywords(_Images, total=False):
    """The settings of ``fiedler_sweep``."""

    model: Any
    groups: Any
    layers: Counts
    k: Counts
    laplacian: Laplacian
    separation: float


class DetectKeywords(_Images, _Attacks, total=False):
    """The settings of ``detect_sweep``."""

    model: Any
    features: Texts
    layers: Counts
    k: Counts
    classes: Texts
    adversarial: File
    framing: Literal["auto", "model", "damagenet"]
    pairs: Literal["fooled", "all"]
    calibration: File
    one_detector: bool
    adaptive: bool
    adaptive_steps: int
    adaptive_images: int
    selection: Literal["shared", "separate"]


class CompareKeywords(_Images, _Measures, total=False):
    """The settings of ``compare_sweep``."""

    models: Any
    cka: Literal["biased", "unbiased"]
    cka_images: int


class DetectorKeywords(TypedDict, total=False):
    """The options of ``load_detector``."""

    weights: File | None
    device: str
    model: Any
