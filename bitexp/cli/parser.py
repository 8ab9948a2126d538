"""Flags, derived from the settings classes."""

import argparse
from typing import Any, NoReturn

from bitexp.errors import InputError, unknown
from bitexp.registry import EXPERIMENTS
from bitexp.settings.base import Settings, SweepSettings
from bitexp.settings.images import DEFAULT_MODEL, ModelSettings
from bitexp.settings.values import brief, show
from bitexp.version import VERSION


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def _add_settings(parser: _Parser, settings: type[Settings], only: tuple[str, ...] = ()) -> None:
    """Flags take text, which the settings class reads. An experiment's own settings come first."""
    fields = settings.model_fields
    owners = {
        name: i
        for i, c in enumerate(settings.__mro__)
        for name in vars(c).get("__annotations__", ())
    }
    for name in sorted(only or fields, key=lambda name: (name != "data", owners[name])):
        field = fields[name]
        default = "" if field.is_required() else field.default
        shown = brief(default) if isinstance(default, tuple) else show(default)
        if name == "models":
            shown = DEFAULT_MODEL
        text = f"{field.description} [{shown}]" if shown else str(field.description)
        switch: dict[str, Any] = {"nargs": "?", "const": "true"} if field.annotation is bool else {}
        parser.add_argument(
            f"--{name.replace('_', '-')}", metavar="X", help=text.replace("%", "%%"), **switch
        )


def build_parser() -> _Parser:
    """The parser of every command."""
    parser = _Parser(
        prog="bitexp",
        description="Look inside neural networks through their binarised activations.",
    )
    parser.add_argument("--version", action="version", version=VERSION)
    parser.add_argument("--launched", action="store_true", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str | None, **options: Any) -> _Parser:
        return commands.add_parser(name, help=text, description=text, **options)

    demo = command("demo", "A short tour of the papers' three experiments, with no download.")
    _add_settings(demo, SweepSettings, (*SweepSettings.EXECUTION, "seed"))
    for name, registration in EXPERIMENTS.items():
        sweep = command(
            name,
            registration.settings.__doc__,
            usage="%(prog)s [--config RECIPE] [--SETTING X ...]",
        )
        sweep.add_argument(
            "--config", metavar="RECIPE", help="A YAML file or a bundled recipe. Flags override it."
        )
        _add_settings(sweep, registration.settings)
    command("recipes", "List the bundled recipes.")
    _add_settings(command("layers", ModelSettings.__doc__), ModelSettings)
    ui = command("ui", "Serve the MLflow UI on this store, on 127.0.0.1.")
    ui.add_argument("--port", type=int, default=5000, help="[5000]")
    ui.add_argument("--experiment-name", default=None, help="[that of the latest sweep]")
    report = command("report", "Redraw a sweep's report from MLflow alone.")
    report.add_argument("run_id", metavar="RUN_ID")
    report.add_argument(
        "--output", metavar="DIR", default=None, help="Write here instead of onto the run."
    )
    score = command("score", "Score images with a logged detector, and print CSV.")
    calibrate = command("calibrate", "Set a detector's threshold on clean images, in a new run.")
    calibrate.add_argument("--false-positive-rate", metavar="X", help="[the one that it had]")
    for each in (score, calibrate):
        each.add_argument(
            "run_id", metavar="RUN_ID", help="A detect trial, a sweep for its best, or a model URI."
        )
        each.add_argument("images", metavar="IMAGES", nargs="+", help="Files or folders.")
        each.add_argument(
            "--weights", metavar="FILE", default=None, help="The model's weights, if they moved."
        )
        each.add_argument("--device", default="auto", help="[auto]")
    cache = command("cache", "Show the cache's place and size.")
    _add_settings(cache, SweepSettings, ("cache",))
    cache.add_argument(
        "--clear", action="store_true", help="Empty it. No logged result is touched."
    )
    return parser


def parse(arguments: list[str]) -> dict[str, Any]:
    """The command and its flags. Underscores count as dashes, as `mlflow run` passes them."""

    def dashed(argument: str) -> str:
        flag, equals, value = argument.partition("=")
        return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument

    parser = build_parser()
    known, rest = parser.parse_known_args(
        [dashed(argument) for argument in arguments] or ["--help"]
    )
    values = vars(known)
    if rest and values["command"] in EXPERIMENTS and rest[0].startswith("--"):
        flags = [
            f"--{name.replace('_', '-')}"
            for name in EXPERIMENTS[values["command"]].settings.model_fields
        ]
        raise unknown("flag", rest[0].partition("=")[0], [*flags, "--config"])
    if rest:
        parser.error(f"cannot use {' '.join(rest)!r}; quote a value that has spaces")
    return values
