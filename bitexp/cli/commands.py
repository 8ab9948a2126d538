"""What each command does."""

import shlex
import sys
import textwrap
from typing import Any

from bitexp.errors import InputError, SweepError, listing
from bitexp.registry import EXPERIMENTS
from bitexp.settings.images import ModelSettings
from bitexp.settings.recipes import bundled_recipes, with_recipe

# What each experiment of the tour asks, and what to look at in its table.
_TOUR = {
    "fiedler": (
        "At which layer does a small network tell the ten digits apart? fiedler_accuracy is how "
        "well the images' bits cluster by digit, with no labels: watch it rise."
    ),
    "detect": (
        "Do the bits reveal attacked images? Read svm_auroc, the detector, beside latent_auroc, "
        "its baseline. noise_flagged shows how much of that is only noticing a perturbation."
    ),
    "dropout": (
        "Does dropout make a network less robust? It seems so in robustness, but high rates also "
        "train for longer. control_robustness is after equal training."
    ),
}
_AFTER_THE_TOUR = (
    "That was a tour on 5,000 digits. `bitexp ui` shows its reports, and `bitexp recipes` lists "
    "the papers' own sweeps."
)


def sweep(kind: str, values: dict[str, Any]) -> None:
    """Runs an experiment, and prints its table and where to look."""
    settings = EXPERIMENTS[kind].settings.parse(with_recipe(kind, values))
    from bitexp.records import FAILURE_TAG
    from bitexp.reports.publish import console_summary
    from bitexp.sweep.driver import run_sweep

    outcome = run_sweep(kind, settings)
    print(f"\n{console_summary(outcome.sweep)}\n")
    print(f"Run     {outcome.sweep.run_id}, with report.html among its artifacts")
    print(f"MLflow  {outcome.tracker.where_to_look()}")
    print(f"Optuna  optuna-dashboard {outcome.storage}   (study {outcome.study.study_name})\n")
    # A search is expected to stray into points that diverge.
    lost = [trial.name for trial in outcome.sweep.children if FAILURE_TAG in trial.tags]
    if lost and settings.sampler == "grid":
        raise SweepError(f"every network failed in {listing(lost)}; the other trials are logged")


def demo(**values: Any) -> None:
    """Runs the three tour recipes."""
    for number, (kind, question) in enumerate(_TOUR.items(), 1):
        print(textwrap.fill(f"{number}. {question}", 100), end="\n\n", flush=True)
        sweep(kind, values | {"config": bundled_recipes()[f"{kind}/demo"]})
    print(textwrap.fill(_AFTER_THE_TOUR, 100))


def recipes() -> None:
    """Prints each bundled recipe with its first comment."""
    for name, path in bundled_recipes().items():
        kind, _, short = name.partition("/")
        title = path.read_text(encoding="utf-8").partition("\n")[0]
        print(f"{f'bitexp {kind} --config {shlex.quote(short)}':<46}{title}")


def layers(**values: Any) -> None:
    """Prints a model's layers."""
    settings = ModelSettings.parse(values)
    from bitexp.models.spec import ModelSpec, Preprocessing

    given = Preprocessing(settings.mean, settings.std, settings.height_and_width, settings.resize)
    subject = (
        ModelSpec.of(settings.model, next(iter(settings.weights), None), given, "").load().subject
    )
    taps, defaults = subject.taps, subject.choose_taps(["all"])
    width = max(30, *(len(tap.name) for tap in defaults)) + 2
    print(f"{'layer':>5}  {'name':<{width}}{'shape':<16}{'bits':>10}")
    for tap in defaults:
        shape = "x".join(map(str, tap.layout.shape))
        print(f"{tap.position:>5}  {tap.name:<{width}}{shape:<16}{tap.size:>10,}")
    if others := taps[len(defaults) :]:
        print(
            f"{len(others)} more gates, in side branches or earlier calls of a reused module, can "
            f"be named too, as in {others[0].name}."
        )


def ui(port: int, experiment_name: str | None) -> None:
    """Serves the MLflow UI until it is interrupted."""
    if not 0 < port < 2**16:
        raise InputError(f"a port is between 1 and 65535, not {port}")
    from bitexp.tracking.ui import serve_ui

    try:
        serve_ui(port, experiment_name)
    except KeyboardInterrupt:
        return


def report(run_id: str, output: str | None) -> None:
    """Redraws a sweep's report."""
    from bitexp.api import redraw_report

    redraw_report(run_id, output)
    print(f"Wrote report.html, its figures and its tables to {output or f'the run {run_id}'}.")


def score(run_id: str, images: list[str], weights: str | None, device: str) -> None:
    """Prints a CSV row for each image."""
    from bitexp.api import load_detector
    from bitexp.reports.tables import as_csv

    detector = load_detector(run_id, weights=weights, device=device)
    print(f"Detector: {detector.name}", file=sys.stderr)
    rows = as_csv(detector.score(images).to_dict("records"))
    # A pipe on Windows, for one, cannot take every letter of a file's name.
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(rows.encode(encoding, "backslashreplace").decode(encoding))


def calibrate(run_id: str, images: list[str], **options: Any) -> None:
    """Prints the id of the new run."""
    from bitexp.api import calibrate_detector

    print(calibrate_detector(run_id, images, **options))


def cache(cache: str | None = None, clear: bool = False) -> None:
    """Prints the cache's place and size, after emptying it if asked."""
    from bitexp.store import Store

    store = Store.at(cache)
    if clear:
        store.clear()
    print(f"{store.root}: {store.size() / 1e6:,.1f} MB")
