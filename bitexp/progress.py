"""What long work shows on standard error."""

import sys

from tqdm.auto import tqdm

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f}/{total} {unit} [{elapsed}<{remaining}]"


def say(*lines: str, quiet: bool) -> None:
    """Prints what is about to be done."""
    if not quiet:
        print(*lines, sep="\n", file=sys.stderr)


def progress_bar(title: str, total: int, unit: str, *, quiet: bool) -> tqdm:
    """A bar on standard error. In a log file it is redrawn only now and then."""
    return tqdm(
        total=total,
        desc=title,
        unit=unit,
        bar_format=_FORMAT,
        disable=quiet,
        mininterval=0.5 if sys.stderr.isatty() else 15,
        miniters=0,
        smoothing=0,
    )
