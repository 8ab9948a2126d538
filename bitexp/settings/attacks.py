"""The attacks, each registered once with its settings. Their code is named, not imported."""

from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, field_validator

from bitexp.errors import unknown
from bitexp.settings.attack_functions import AttackFunction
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


SearchPrecision = Literal["auto", "float32"]
_SEARCH = {"search_precision": "search_precision"}
ATTACKS = {
    "fgsm": AttackKind("bitexp.attacks.linf:FGSM", True, 64),
    "pgd": AttackKind("bitexp.attacks.linf:PGD", True, 32, {"steps": "pgd_steps", **_SEARCH}),
    "apgd": AttackKind("bitexp.attacks.apgd:APGD", True, 32, {"steps": "apgd_steps", **_SEARCH}),
    "cw": AttackKind(
        "bitexp.attacks.carlini_wagner:CarliniWagner",
        False,
        8,
        {"rounds": "cw_rounds", "steps": "cw_steps", **_SEARCH},
    ),
    "ddn": AttackKind("bitexp.attacks.ddn:DDN", False, 16, {"steps": "ddn_steps", **_SEARCH}),
}
# What the pool holds when no other attack is named.
PAPER_ATTACKS = ("fgsm", "pgd", "cw")
# Besides the attacks, a sweep takes images from a folder, and a pool of its other attacks.
SUPPLIED, POOLED = "supplied", "all"
ATTACK_NAMES = (*ATTACKS, SUPPLIED, POOLED)

_OWN = AttackKind("bitexp.attacks.own:OwnAttack", False, 4)
_OWN_BUDGETED = AttackKind("bitexp.attacks.own:OwnBudgetedAttack", True, 8)


def _name_or_function(value: Any) -> str | AttackFunction:
    if callable(value):
        value = AttackFunction.of(value)
        if value.name in ATTACK_NAMES:
            raise ValueError(f"{value} is the name of a built-in attack; rename the function")
    if not isinstance(value, AttackFunction) and value not in ATTACK_NAMES:
        raise unknown("attack", value, ATTACK_NAMES)
    return value


Attacks = Names[Annotated[Any, BeforeValidator(_name_or_function)]]


class AttackSettings(Settings):
    """Which attacks to run, and their own settings."""

    attacks: Attacks = ("fgsm", "pgd")
    """Any of fgsm, pgd, apgd, cw and ddn. In Python, functions too."""
    pgd_steps: Count = 10
    """Steps of PGD, each a quarter of epsilon."""
    apgd_steps: Count = 10
    """Steps of APGD, which chooses their size."""
    cw_rounds: Count = 3
    """Rounds of Carlini-Wagner's search for its constant."""
    cw_steps: Count = 50
    """Adam steps in each round."""
    ddn_steps: Count = 20
    """Steps of DDN. More find nearer images."""
    search_precision: SearchPrecision = "auto"
    """auto lets attacks of many steps follow bfloat16 gradients on CPUs where those are faster."""

    @field_validator("attacks")
    @classmethod
    def _each_has_its_own_name(cls, attacks: tuple[Any, ...]) -> tuple[Any, ...]:
        if not attacks:
            raise ValueError(f"name at least one of {', '.join(ATTACKS)}")
        distinct = tuple(dict.fromkeys(attacks))
        names = [str(attack) for attack in distinct]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two functions are called {name}; give each its own __name__")
        return distinct

    @property
    def attack_names(self) -> tuple[str, ...]:
        """The names of ``attacks``, in order."""
        return tuple(map(str, self.attacks))

    @property
    def attack_functions(self) -> dict[str, AttackFunction]:
        """The user's own among ``attacks``, by name."""
        return {each.name: each for each in self.attacks if isinstance(each, AttackFunction)}

    @property
    def attack_digests(self) -> dict[str, str]:
        """What identifies the user's own attacks, for a sweep's digests."""
        return {f"attack_{name}": each.digest for name, each in self.attack_functions.items()}

    def kind_of(self, name: str) -> AttackKind:
        """The registration of a built-in attack, or its equivalent for a function."""
        if function := self.attack_functions.get(name):
            return _OWN_BUDGETED if function.has_epsilon else _OWN
        return ATTACKS[name]

    def attack(self, name: str, epsilon: float) -> Any:
        """The named attack with these settings, and with the epsilon if it takes one."""
        kind = self.kind_of(name)
        arguments = {argument: getattr(self, setting) for argument, setting in kind.options.items()}
        if function := self.attack_functions.get(name):
            arguments["function"] = function
        if kind.has_epsilon:
            arguments["epsilon"] = epsilon
        return resolve_name(kind.code)(**arguments)
