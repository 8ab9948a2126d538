"""The attacks, each registered once with its settings. Their code is named, not imported."""

from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Annotated, Any

from pydantic import AfterValidator

from bitexp.errors import unknown
from bitexp.settings.base import Settings
from bitexp.settings.values import Count, Names


@dataclass(frozen=True)
class AttackKind:
    """``options`` maps the class's arguments to the settings that give them.

    ``images_per_job`` is chosen so that an interruption loses seconds of work.
    """

    code: str
    has_epsilon: bool
    images_per_job: int
    options: dict[str, str] = field(default_factory=dict)


ATTACKS = {
    "fgsm": AttackKind("bitexp.attacks.linf:FGSM", True, 64),
    "pgd": AttackKind("bitexp.attacks.linf:PGD", True, 16, {"steps": "pgd_steps"}),
    "cw": AttackKind(
        "bitexp.attacks.carlini_wagner:CarliniWagner",
        False,
        4,
        {"rounds": "cw_rounds", "steps": "cw_steps"},
    ),
}
# Besides these, a sweep takes images from a folder, and a pool of its other attacks.
SUPPLIED, POOLED = "supplied", "all"
ATTACK_NAMES = (*ATTACKS, SUPPLIED, POOLED)


class AttackSettings(Settings):
    """The attacks' own settings."""

    pgd_steps: Count = 10
    """Steps of PGD, each a quarter of epsilon."""
    cw_rounds: Count = 3
    """Rounds of Carlini-Wagner's search for its constant."""
    cw_steps: Count = 50
    """Adam steps in each round."""

    def attack(self, name: str, epsilon: float) -> Any:
        """The named attack with these settings, and with the epsilon if it takes one."""
        kind = ATTACKS[name]
        arguments = {argument: getattr(self, setting) for argument, setting in kind.options.items()}
        budget = {"epsilon": epsilon} if kind.has_epsilon else {}
        return resolve_name(kind.code)(**budget, **arguments)


def _known(name: str) -> str:
    if name not in ATTACK_NAMES:
        raise unknown("attack", name, ATTACK_NAMES)
    return name


AttackNames = Names[Annotated[str, AfterValidator(_known)]]
