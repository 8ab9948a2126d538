"""Settings of the dropout experiment."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from bitexp.settings.replicates import ReplicateSettings
from bitexp.settings.values import Count, Epsilons, Number, Share, Swept, Text, Whole

# The defaults are the published protocol. These are the differences of the described one.
DESCRIBED = {
    "output": "sigmoid",
    "targets": "binary",
    "dropout_on": "hidden",
    "dropout_repeats": 1,
    "stop_metric": "top1",
    "stop_with_dropout": False,
    "stop_images": 0,
    "relay_measure": "coinformation",
    "relay_matrix": "removal",
    "smearing_form": "pairwise",
}
_Strength = Annotated[Number, Field(ge=0)]


def _rate(value: float) -> float:
    if not 0 <= value < 1:
        raise ValueError("a dropout rate is at least 0 and below 1, like 0,0.1,0.3")
    return value


class DropoutSettings(ReplicateSettings):
    """Train small digit networks; score their robustness, smearing and H_c."""

    data: Text = "mnist"
    """mnist, fashion-mnist, mnist-5k, or a folder of idx files."""
    rates: Swept[Annotated[Number, AfterValidator(_rate)]] = tuple(i / 40 for i in range(13))
    """Nominal dropout rates. Tests compare each with the first."""
    widths: Swept[Annotated[Count, Field(ge=2, le=1024)]] = (20,)
    """Hidden nodes."""
    weight_decays: Swept[_Strength] = (0.0,)
    """L2 penalties, added to the gradient as in torch's Adam."""
    adversarial_epsilons: Swept[Share] = (0.0,)
    """Adversarial training: half of each batch is replaced by FGSM images of this size."""
    l1_penalties: Swept[_Strength] = (0.0,)
    """L1 penalties on the input weights, such as 3e-5."""
    smearing_penalties: Swept[_Strength] = (0.0,)
    """Penalties on the share of each node's variance that is within classes, such as 0.1."""
    epochs: Count | None = None
    """Train for exactly this long, with no stop rule and no control."""
    protocol: Literal["published", "described"] = "published"
    """The authors' code or their prose. Sets the ten settings below, unless they are given."""
    output: Literal["tanh", "sigmoid"] = "tanh"
    """Activation of the output layer."""
    targets: Literal["signed", "binary"] = "signed"
    """Targets of +1 and -1, or of 1 and 0."""
    dropout_on: Literal["input", "hidden"] = "input"
    """Where dropout applies."""
    dropout_repeats: Annotated[Count, Field(le=4)] = 2
    """How often it applies; twice makes the effective rate 1 - (1 - p)^2."""
    stop_metric: Literal["balanced", "top1"] = "balanced"
    """The training accuracy that the stop rule checks after each epoch."""
    stop_with_dropout: bool = True
    """Whether dropout stays on for that check."""
    stop_images: Annotated[Whole, Field(ge=0)] = 1000
    """Fresh random images a class for that check; 0 takes all."""
    relay_measure: Literal["mutual", "coinformation"] = "mutual"
    """What the greedy removal of nodes keeps highest."""
    relay_matrix: Literal["accumulated", "removal"] = "accumulated"
    """A node's entry: the loss accumulated while it stays, or the loss at its removal."""
    smearing_form: Literal["column", "pairwise"] = "column"
    """Which form is logged as smearing: column sum minus maximum, or pairwise minima."""
    stop_accuracy: Share = 0.96
    """Training stops when the checked accuracy reaches this."""
    max_epochs: Count = 5000
    """A network that gets this far counts as not converged."""
    control_steps: Annotated[Whole, Field(ge=0)] = 3000
    """Also score each network after this many steps, rounded up to epochs; 0 turns that off."""
    learning_rate: Annotated[Number, Field(gt=0)] = 0.001
    """Adam's step size."""
    batch_size: Count = 1000
    """Images in a step."""
    fgsm_epsilons: Epsilons = tuple(i / 20 for i in range(7))
    """Sizes of both attacks; robustness is the mean accuracy over them."""
    fgsm_loss: Literal["output", "cross_entropy"] = "output"
    """What FGSM climbs: minus the true class's output, or the cross-entropy."""
    objective: str = "robustness"
    """The trial metric that Optuna records and a search optimises."""

    @model_validator(mode="before")
    @classmethod
    def _apply_protocol(cls, values: dict[str, Any]) -> dict[str, Any]:
        return DESCRIBED | values if values.get("protocol") == "described" else values

    @model_validator(mode="after")
    def _targets_in_reach(self) -> Self:
        if self.output == "sigmoid" and self.targets == "signed":
            raise ValueError("a sigmoid output cannot reach -1; add --targets binary")
        return self
