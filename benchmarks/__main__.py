"""Prints each step's time beside its baseline's, or whole commands' times, as a Markdown table."""

import argparse
import os
import subprocess
import sys
import warnings
from pathlib import Path
from pkgutil import resolve_name

STEPS = (
    "training:stack",
    "training:untuned",
    "training:remedies",
    "training:own_module",
    "digits:fgsm",
    "digits:relay",
    "digits:hessian",
    "networks:extraction",
    "networks:transformer",
    "networks:pgd",
    "networks:detector",
    "bits:chi_square",
    "bits:hamming",
    "bits:fiedler",
    "bits:cka",
    "tracking:logging",
)
HEADER = (
    "| Work | Baseline | Baseline (ms) | bitexp (ms) | Ratio | Target | Added memory (MB), "
    "theirs / ours |\n"
    "|---|---|--:|--:|--:|--:|--:|"
)


def run_step(step, options):
    from benchmarks.measuring import measure

    warnings.simplefilter("ignore")
    for row in resolve_name(f"benchmarks.{step}")(options):
        print(*measure(row, options.repeats), sep="\n", flush=True)


def data(name):
    return str(Path(name).absolute()) if Path(name).is_dir() else name


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help="run only the rows whose names hold one of these")
    parser.add_argument("--end-to-end", action="store_true", help="time whole commands")
    parser.add_argument("--repeats", type=int, default=5)
    for name, default in (
        ("mnist", "mnist"),
        ("fashion", "fashion-mnist"),
        ("photos", "imagenette"),
    ):
        parser.add_argument(f"--{name}", type=data, default=default, help=f"a folder [{default}]")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ |= {"MLFLOW_LOGGING_LEVEL": "ERROR", "MLFLOW_DISABLE_TELEMETRY": "true"}
    if options.end_to_end:
        return resolve_name("benchmarks.end_to_end:run")(options)
    if options.step:
        return run_step(options.step, options)
    print(HEADER, flush=True)
    steps = [
        step for step in STEPS if not options.only or any(part in step for part in options.only)
    ]
    # A process for each step, so that none inherits another's memory or patches.
    command = [sys.executable, "-m", "benchmarks", *sys.argv[1:], "--step"]
    return max((subprocess.call([*command, step]) for step in steps), default=0)


raise SystemExit(main())
