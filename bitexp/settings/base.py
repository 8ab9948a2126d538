"""What all settings share: validation with one-line errors, and the options of every sweep."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from bitexp.errors import InputError, unknown
from bitexp.settings.objectives import Direction, Objective, objectives_of, usual_direction
from bitexp.settings.values import Count, Names, Span, Text, show

MOST_TRIALS = 10_000
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Settings(BaseModel):
    """Frozen and validated. The string under a field is its help text."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """The settings, or an ``InputError`` that names the first value that is wrong."""
        for name in values:
            if name not in cls.model_fields:
                raise unknown("setting", name, cls.model_fields)
        try:
            return cls(**values)
        except ValidationError as error:
            first = error.errors()[0]
            reason = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
            if first["type"] == "missing":
                field = str(first["loc"][0])
                reason = f"{field} is required. {cls.model_fields[field].description}"
            elif first["loc"]:
                reason = f"{first['loc'][0]}: cannot use {show(first['input'])[:200]!r}: {reason}"
            raise InputError(reason) from None

    def typed(self) -> dict[str, str]:
        """Every setting that has a value, as it would be typed."""
        return {name: text for name, _ in self if (text := self.typed_value(name))}

    def typed_value(self, name: str) -> str:
        """One setting as it would be typed."""
        return show(getattr(self, name))


class SweepSettings(Settings):
    """The settings of every experiment."""

    # Where and how a sweep runs changes no result, so these enter no key.
    EXECUTION: ClassVar = ("device", "threads", "scheduler", "cache", "experiment_name", "quiet")

    seed: Seed = 0
    """Decides every random draw."""
    sampler: Literal["grid", "tpe"] = "grid"
    """Score every point on the test data, or search on validation data."""
    trials: Annotated[Count, Field(le=MOST_TRIALS)] = 20
    """How many points a search tries."""
    objective: str = ""
    """The trial metric that Optuna records and a search optimises."""
    direction: Direction = "max"
    """Whether a high or a low objective is better."""
    objectives: Names[str] = ()
    """Several metrics in place of objective. The result is then their Pareto front."""
    directions: Names[Direction] = ()
    """max or min for each. Default: min for smearing, h_c, false alarms, k and epochs."""
    device: str = "auto"
    """cpu, cuda or cuda:N; auto takes a GPU if there is one."""
    threads: Annotated[Count, Field(le=4096)] | None = None
    """CPU threads, by default as many as torch uses."""
    scheduler: str | None = None
    """Address of a Dask scheduler whose workers do the work."""
    cache: Text | None = None
    """Folder for finished work, by default BITEXP_CACHE or the user's cache."""
    experiment_name: str | None = None
    """The MLflow experiment, by default MLflow's active one or bitexp."""
    quiet: bool = False
    """Print no progress."""

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """``objective`` and ``direction`` come out as those of the first objective."""
        settings = super().parse(values)
        if not settings.objectives:
            default = {} if "objective" in values else {"objective": settings.default_objective()}
            return settings.model_copy(update=default)
        directions = settings.directions or tuple(map(usual_direction, settings.objectives))
        first = {"objective": settings.objectives[0], "direction": directions[0]}
        return settings.model_copy(update=first | {"directions": directions})

    def default_objective(self) -> str:
        """The objective if none is given, which may depend on the other settings."""
        return self.objective

    @property
    def all_objectives(self) -> list[Objective]:
        """What is optimised, however it was given."""
        return objectives_of(self.typed())

    @model_validator(mode="after")
    def _objectives_are_clear(self) -> Self:
        if self.objectives and {"objective", "direction"} & self.model_fields_set:
            raise ValueError("give objectives and directions, or objective and direction, not both")
        if len(set(self.objectives)) < len(self.objectives):
            raise ValueError("objectives: a metric is named twice")
        if len(self.directions) not in (0, len(self.objectives)):
            raise ValueError("directions needs max or min for each of objectives")
        return self

    @model_validator(mode="after")
    def _ranges_need_a_search(self) -> Self:
        for name, value in self:
            self.refuse_range_in_grid(name, value)
        return self

    def refuse_range_in_grid(self, name: str, values: Any) -> None:
        """Only a search can take a range."""
        if isinstance(values, Span) and self.sampler == "grid":
            raise ValueError(
                f"{name}: the range {show(values)} needs --sampler tpe; for a grid, list values"
            )
