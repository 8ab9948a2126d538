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
    "attacks:step",
    "attacks:accuracy",
    "attacks:minimal",
    "networks:detector",
    "bits:chi_square",
    "bits:hamming",
    "bits:fiedler",
    "bits:cka",
    "tracking:logging",
)
CUDA_STEPS = ("cuda:training", "cuda:extraction", "cuda:attack")
WITHOUT_AVX512 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi2,+popcnt",
}
HEADER = (
    "| Work | Baseline | Baseline (ms) | bitexp (ms) | Ratio | Target | Added memory (MB), "
    "theirs / ours |\n"
    "|---|---|--:|--:|--:|--:|--:|"
)


def run_step(step, options):
    from benchmarks.measuring import measure

    warnings.simplefilter("ignore")
    for row in resolve_name(f"benchmarks.{step}")(options):
        print(measure(row, options.repeats), flush=True)


def data(name):
    return str(Path(name).absolute()) if Path(name).is_dir() else name


def check_cuda():
    """Runs the tests that need a GPU. They would skip without one, which must not pass here."""
    import torch

    if not torch.cuda.is_available():
        return "there is no GPU that torch can use"
    tests = Path(__file__).parents[1] / "tests"
    return subprocess.call([sys.executable, "-m", "pytest", "-m", "cuda", "-n", "0", str(tests)])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help="run only the rows whose names hold one of these")
    parser.add_argument("--end-to-end", action="store_true", help="time whole commands")
    parser.add_argument("--without-avx512", action="store_true", help="as on an older x86 CPU")
    parser.add_argument("--cuda", action="store_true", help="run every CUDA check and benchmark")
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
    if options.without_avx512:
        os.environ |= WITHOUT_AVX512
    if options.end_to_end:
        return resolve_name("benchmarks.end_to_end:run")(options)
    if options.step:
        return run_step(options.step, options)
    if options.cuda and (status := check_cuda()):
        return status
    print(HEADER, flush=True)
    steps = [
        step
        for step in (CUDA_STEPS if options.cuda else STEPS)
        if not options.only or any(part in step for part in options.only)
    ]
    # A process for each step, so that none inherits another's memory or patches.
    command = [sys.executable, "-m", "benchmarks", *sys.argv[1:], "--step"]
    return max((subprocess.call([*command, step]) for step in steps), default=0)


raise SystemExit(main())
