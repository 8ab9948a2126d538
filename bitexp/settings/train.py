"""Settings of a sweep over a user's own training."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from bitexp.settings.axes import Axes
from bitexp.settings.measures import AnalysisOptions, PixelRange, Units
from bitexp.settings.objects import Data, name_of
from bitexp.settings.preprocessing import Normalisation, Size
from bitexp.settings.replicates import ReplicateSettings
from bitexp.settings.values import Count, Epsilons, Names, Text, Whole

_Measure = Literal["accuracy", "robustness", "smearing", "h_c"]


def _code(value: Any) -> Any:
    if hasattr(value, "named_modules") and not isinstance(value, type):
        raise ValueError("give a function that builds a fresh module, not the module itself")
    return value if callable(value) else str(value)


class TrainSettings(ReplicateSettings, Normalisation):
    """Train your own LightningModule at each point; score its robustness, smearing and H_c."""

    # Axes of these names replace the settings, and reach the user's function only if it asks.
    LOOP_AXES: ClassVar = ("epochs", "batch_size")

    data: Data
    """mnist, fashion-mnist, mnist-5k, idx files, pictures (with --size), or FILE.py:function."""
    module: Annotated[Any, BeforeValidator(_code)]
    """FILE.py:build or package.module:build: a function from a point to a LightningModule."""
    axes: Axes = ()
    """Its arguments, as in "decay=0,1e-3; width=16,32". Tests compare each with the first."""
    epochs: Count = 5
    """Passes over the training images."""
    batch_size: Count | None = None
    """Images in a step; by default a loader's own, or 128."""
    size: Size = None
    """The side to which pictures are resized and cropped, or their height and width: 32x48."""
    channels: Annotated[Literal[1, 3], BeforeValidator(int)] = 3
    """Whether those pictures are read as grey or as RGB."""
    loader_workers: Annotated[Whole, Field(ge=0, le=256)] | None = None
    """Processes that load the training images; by default a loader's own, or none."""
    pixel_range: PixelRange = (0.0, 1.0)
    """The lowest and highest input that the module takes, in place of mean and std."""
    measures: Annotated[Names[_Measure], Field(min_length=1)] = (
        *("accuracy", "robustness"),
        *("smearing", "h_c"),
    )
    """Which of accuracy, robustness (under both attacks), smearing and h_c to compute."""
    epsilons: Epsilons = AnalysisOptions.model_fields["epsilons"].default
    """Attack sizes, as shares of the pixel range; robustness is the mean accuracy over them."""
    relay_layer: Text | None = None
    """The layer or module for smearing. Default: the last hidden layer."""
    units: Units = 20
    """How many of its most class-informative units to use."""
    objective: str = "strong_robustness"
    """The trial metric that Optuna records. Without the measure robustness, accuracy."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for axis in self.axes:
            self.refuse_range_in_grid(axis.name, axis.values)
            if axis.name in self.LOOP_AXES and not all(
                type(value) is int and value > 0 for value in axis.values
            ):
                raise ValueError(f"axes: {axis.name} takes whole numbers from 1")
        _ = self.analysis_options
        return self

    def default_objective(self) -> str:
        """One that is measured."""
        return self.objective if "robustness" in self.measures else "accuracy"

    @property
    def analysis_options(self) -> AnalysisOptions:
        """How a trained network is measured. Accuracy always is, to tell whether it has learnt."""
        names = ("mean", "std", "pixel_range", "epsilons", "relay_layer", "units", "seed")
        measures = tuple(dict.fromkeys(["accuracy", *self.measures]))
        given = {name: getattr(self, name) for name in names}
        return AnalysisOptions.parse(given | {"measures": measures, "attacks": "fgsm"})

    def typed_value(self, name: str) -> str:
        """Code is shown by its name, and data objects by their class."""
        if name == "axes":
            return "; ".join(map(str, self.axes))
        if name == "module":
            return getattr(self.module, "__name__", None) or name_of(self.module)
        if name == "data":
            return name_of(self.data[0] if isinstance(self.data, tuple) else self.data)
        return super().typed_value(name)
