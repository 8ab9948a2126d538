"""Settings of the experiments on photographs."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from bitexp.settings.attacks import SUPPLIED, Attacks, AttackSettings
from bitexp.settings.base import SweepSettings
from bitexp.settings.comparisons import Groups
from bitexp.settings.detectors import DetectorSettings, Features
from bitexp.settings.measures import MEASURES, Laplacian, MeasureNames, MeasureOptions
from bitexp.settings.objects import Data, Model, Models, name_of
from bitexp.settings.preprocessing import InputOptions, PreprocessingSettings
from bitexp.settings.values import Count, Names, Share, Swept, Text, show

DEFAULT_MODEL = "timm/resnet50.tv_in1k"


class ModelSettings(PreprocessingSettings):
    """List a model's layers and their sizes."""

    model: Model = DEFAULT_MODEL
    """A timm, torchvision or Hugging Face name, an MLflow model URI, or digits-cnn."""

    def typed_value(self, name: str) -> str:
        """A live model is shown by its class."""
        return name_of(self.model) if name == "model" else super().typed_value(name)


class ImageSettings(SweepSettings, PreprocessingSettings, InputOptions):
    """The images of a sweep."""

    data: Data
    """imagenette, mnist-5k, hf:NAME, or a folder of class folders, with or without train/, val/."""
    labels: Text | None = None
    """For a flat folder of images: a list of file names and classes."""
    images_per_class: Count | None = None
    """Use at most this many images of a class from each folder, drawn by the seed."""
    drop_duplicates: bool = False
    """Leave out training files that are also test files, instead of stopping."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """bfloat16 extracts and attacks faster on CPUs that have it; it changes 1% of late bits."""

    def typed_value(self, name: str) -> str:
        """A data object is shown by its class."""
        return name_of(self.data) if name == "data" else super().typed_value(name)


class FiedlerSettings(ImageSettings, ModelSettings):
    """Partition images by the Fiedler vector of their bits, layer by layer."""

    groups: Groups = None
    """+ joins classes, commas separate groups, ; separates comparisons. Default: every class."""
    layers: Names[Text] = ("all",)
    """Positions (1-17), names (layer4.2), last or all; 1..17 for a search."""
    k: Swept[Count] = (1000,)
    """How many bits to select. By default, a layer that has fewer gives them all."""
    laplacian: Laplacian = "normalised"
    """The paper's is unnormalised, which fails beyond two groups."""
    separation: Share = 0.95
    """The accuracy at which the metric separating_k counts groups as separated."""
    objective: str = "fiedler_accuracy"
    """The trial metric that Optuna records and a search optimises."""

    @model_validator(mode="before")
    @classmethod
    def _fewer_bits_are_better(cls, values: dict[str, Any]) -> dict[str, Any]:
        return (
            {"direction": "min"} | values if values.get("objective") == "separating_k" else values
        )


class DetectSettings(ImageSettings, ModelSettings, AttackSettings, DetectorSettings):
    """Attack images, and detect the attacks from their bits."""

    features: Annotated[Names[Features], Field(min_length=1)] = ("selected", "stability")
    """selected is the paper's k bits; stability is how all bits change in an image's copies."""
    attacks: Attacks = ("fgsm", "pgd")
    """fgsm, pgd, apgd, cw, ddn, supplied, all. all pools the others; alone, fgsm, pgd and cw."""
    epsilons: Swept[Share] = (2 / 255, 8 / 255)
    """Budgets of the attacks that take one, used in whole grey levels."""
    layers: Names[Text] = ("last",)
    """The layers of selected bits: positions (1-17), names, last or all; 1..17 for a search."""
    k: Swept[Count] = (1000, 2048)
    """How many bits to select. By default, a layer that has fewer gives them all."""
    classes: Names[Text] = ()
    """Classes to use, or one of the ImageNet sets random, broad, subclasses. Default: all."""
    adversarial: Text | None = None
    """A folder of attacked images, named as their originals. Adds the attack supplied."""
    framing: Literal["auto", "model", "damagenet"] = "auto"
    """Whose resize and crop to use; auto is damagenet with --adversarial, else model."""
    pairs: Literal["fooled", "all"] = "fooled"
    """Keep the attacked images that changed the prediction, or all that changed at all."""
    calibration: Text | None = None
    """A folder of clean, unlabelled images from where it will be used, to set the threshold."""
    one_detector: bool = False
    """Fit one detector for all attacks and epsilons, and log it as a model that stands alone."""
    adaptive: bool = False
    """Also attack each detector with an attack that knows it."""
    adaptive_steps: Count = 40
    """Steps of that attack, at most. It stops for an image once it has won."""
    adaptive_images: Count = 100
    """How many test images it attacks, at most."""
    selection: Literal["shared", "separate"] = "shared"
    """separate selects other bits for attacked images, as the paper does. It leaks the answer."""
    objective: str = "svm_auroc"
    """The trial metric that Optuna records and a search optimises."""

    @model_validator(mode="after")
    def _attacks_can_run(self) -> Self:
        if SUPPLIED in self.attacks and not self.adversarial:
            raise ValueError("the attack 'supplied' needs --adversarial DIR")
        asks_for_a_rate = self.calibration or "false_positive_rate" in self.model_fields_set
        if asks_for_a_rate and not any(map(self.rate_for, self.features)):
            raise ValueError("the paper's threshold is not calibrated; add --threshold calibrated")
        if self.one_detector and self.sampler != "grid":
            raise ValueError("one_detector pools every epsilon, so it cannot go with a search")
        return self


class CompareSettings(ImageSettings, MeasureOptions):
    """Measure several models or checkpoints on the same images, and compare their layers."""

    models: Models = (("", DEFAULT_MODEL),)
    """Models, as for --model. One model takes each of --weights; several take one each."""
    measures: MeasureNames = tuple(name for name in MEASURES if name != "detection")
    """Which of accuracy, robustness, fiedler, detection, smearing and h_c to compute."""
    class_pairs: Count | None = None
    """Without groups, average over this many seeded pairs. Default: every class is a group."""
    layers: Names[Text] = ("all",)
    """The layers of each model to partition and to compare."""
    cka: Literal["biased", "unbiased"] = "biased"
    """The usual form of CKA, or the one that is near zero for unrelated layers."""
    cka_images: Count = 1000
    """CKA uses the test images, or this many of them, evenly spaced."""
    objective: str = "fiedler_accuracy"
    """The trial metric that Optuna records. Without the measure fiedler, the first measure's."""

    def default_objective(self) -> str:
        """One that is measured."""
        first = self.metrics_of(self.measures[0])[0]
        return self.objective if "fiedler" in self.measures else first

    def typed_value(self, name: str) -> str:
        """Models are shown by their labels, or else by their names or classes."""
        if name == "models":
            return show([label or name_of(model) for label, model in self.models])
        return super().typed_value(name)

    @model_validator(mode="after")
    def _weights_have_their_models(self) -> Self:
        if self.sampler != "grid":
            raise ValueError("compare measures every model, so it has nothing to search")
        if not (self.models and self.measures):
            raise ValueError("name at least one model and one measure")
        if len(self.models) > 1 and len(self.weights) not in (0, len(self.models)):
            raise ValueError(
                f"there are {len(self.models)} models and {len(self.weights)} weights; give one "
                "model, or weights for each (- keeps a model's own)"
            )
        return self
