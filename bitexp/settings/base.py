"""What all settings share: validation with one-line errors, and the options of every sweep."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from bitexp.errors import InputError, unknown
from bitexp.settings.values import Count, Span, Text, show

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
    direction: Literal["max", "min"] = "max"
    """Whether a high or a low objective is better."""
    device: str = "auto"
    """cpu, cuda or cuda:N; auto takes a GPU if there is one."""
    threads: Annotated[Count, Field(le=4096)] | None = None
    """CPU threads, by default as many as torch uses."""
    scheduler: str | None = None
    """Address of a Dask scheduler whose workers do the work."""
    cache: Text | None = None
    """Folder for finished work, by default BITEXP_CACHE or the user's cache."""
    experiment_name: str | None = None
    """The MLflow experiment, by default MLFLOW_EXPERIMENT_NAME or bitexp."""
    quiet: bool = False
    """Print no progress."""

    @model_validator(mode="after")
    def _ranges_need_a_search(self) -> Self:
        for name, value in self:
            if isinstance(value, Span) and self.sampler == "grid":
                raise ValueError(
                    f"{name}: the range {show(value)} needs --sampler tpe; for a grid, list values"
                )
        return self
