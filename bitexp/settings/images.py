"""Settings of the two experiments on photographs."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from bitexp.settings.base import Settings, SweepSettings
from bitexp.settings.comparisons import Groups
from bitexp.settings.values import Count, Names, Number, Numbers, Share, Swept, Text

DEFAULT_MODEL = "timm/resnet50.tv_in1k"


class ModelSettings(Settings):
    """List a model's layers and their sizes."""

    model: Text = DEFAULT_MODEL
    """A timm name, a torchvision architecture or an MLflow model URI."""
    weights: Names[Text] = ()
    """Files of weights to compare: safetensors, state dicts or Lightning checkpoints."""
    mean: Numbers[Number] | None = None
    """The mean that the model subtracts from [0, 1] pixels, one value a channel."""
    std: Numbers[Annotated[Number, Field(gt=0)]] | None = None
    """The deviation that it divides by, one value a channel."""
    size: Annotated[Count, Field(le=4096)] | None = None
    """The side of the model's square input."""


class ImageSettings(SweepSettings, ModelSettings):
    data: Text
    """imagenette, mnist-5k, or a folder of class folders, with or without train/ and val/."""
    labels: Text | None = None
    """For a flat folder of images: a list of file names and classes."""
    images_per_class: Count | None = None
    """Use at most this many images of a class from each folder, drawn by the seed."""
    drop_duplicates: bool = False
    """Leave out training files that are also test files, instead of stopping."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """bfloat16 extracts faster on CPUs that have it, and changes about 1% of late bits."""


class FiedlerSettings(ImageSettings):
    """Partition images by the Fiedler vector of their bits, layer by layer."""

    groups: Groups = None
    """+ joins classes, commas separate groups, ; separates comparisons. Default: every class."""
    layers: Names[Text] = ("all",)
    """Positions (1-17), names (layer4.2), last or all; 1..17 for a search."""
    k: Swept[Count] = (1000,)
    """How many bits to select."""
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


class DetectSettings(ImageSettings):
    """Attack images, and detect the attacks from bits with a linear SVM."""

    attacks: Names[Literal["fgsm", "pgd", "cw", "supplied", "all"]] = ("fgsm", "pgd")
    """fgsm, pgd, cw, supplied, all. all pools the others listed; alone, it runs every attack."""
    epsilons: Swept[Share] = (2 / 255, 8 / 255)
    """Budgets of FGSM and PGD, used in whole grey levels."""
    layers: Names[Text] = ("last",)
    """Positions (1-17), names (layer4.2), last or all; 1..17 for a search."""
    k: Swept[Count] = (1000, 2048)
    """How many bits to select."""
    classes: Names[Text] = ()
    """Classes to use, or one of the ImageNet sets random, broad, subclasses. Default: all."""
    adversarial: Text | None = None
    """A folder of attacked images, named as their originals. Adds the attack supplied."""
    framing: Literal["auto", "model", "damagenet"] = "auto"
    """Whose resize and crop to use; auto is damagenet with --adversarial, else model."""
    pairs: Literal["fooled", "all"] = "fooled"
    """Keep the attacked images that changed the prediction, or all that changed at all."""
    negatives: Literal["clean", "clean+noise"] = "clean"
    """What the detector learns to pass."""
    selection: Literal["shared", "separate"] = "shared"
    """separate selects other bits for attacked images, as the paper does. It leaks the answer."""
    pgd_steps: Count = 10
    """Steps of PGD, each a quarter of epsilon."""
    cw_rounds: Count = 3
    """Rounds of Carlini-Wagner's search for its constant."""
    cw_steps: Count = 50
    """Adam steps in each round."""
    objective: str = "svm_auroc"
    """The trial metric that Optuna records and a search optimises."""

    @model_validator(mode="after")
    def _attacks_can_run(self) -> Self:
        if not self.attacks:
            raise ValueError("attacks: name at least one of fgsm, pgd, cw, supplied, all")
        if "supplied" in self.attacks and not self.adversarial:
            raise ValueError("the attack 'supplied' needs --adversarial DIR")
        return self
