"""Timing and peak memory, the same way for every contender."""

import statistics
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil


@contextmanager
def peak_of(sample: Callable[[], int], interval: float):
    """Yields a list whose one item is the highest sample so far."""
    peak, done = [sample()], threading.Event()

    def watch():
        while not done.wait(interval):
            with suppress(psutil.Error):
                peak[0] = max(peak[0], sample())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


def resident():
    own = psutil.Process()
    return sum(process.memory_info().rss for process in [own, *own.children()])


@dataclass
class Contender:
    """``units`` is how much work one call does, where contenders do different amounts.

    ``answer`` gives the result to check, for a baseline whose ``run`` does not return it.
    """

    name: str
    run: Callable[[], object]
    units: int = 1
    answer: Callable[[], object] | None = None


@dataclass
class Row:
    """``agree`` takes our answer and a baseline's, and raises unless they are the same."""

    work: str
    target: float | None
    ours: Contender
    baselines: list[Contender]
    agree: Callable[[object, object], None]
    note: Callable[[float], str] = lambda seconds: ""
    most_repeats: int | None = None


def measure(row: Row, repeats: int) -> str:
    """A table line against the fastest baseline. All take turns, so that drift hits them alike."""
    contenders = [row.ours, *row.baselines]
    row.ours.run()
    answers, memory, times = [], [], [[] for _ in contenders]
    for contender in contenders:
        start = resident()
        with peak_of(resident, 0.002) as peak:
            answers.append(contender.run())
        memory.append((peak[0] - start) / 1e6)
    for baseline, answer in zip(row.baselines, answers[1:], strict=True):
        row.agree(answers[0], baseline.answer() if baseline.answer else answer)
    del answers
    for _ in range(min(repeats, row.most_repeats or repeats)):
        for contender, own in zip(contenders, times, strict=True):
            # Lets the last contender's threads stop spinning.
            time.sleep(0.2)
            start, calls = time.perf_counter(), 0
            while not calls or time.perf_counter() - start < 0.3:
                contender.run()
                calls += 1
            own.append((time.perf_counter() - start) / calls / contender.units)
    ours, *others = map(statistics.median, times)
    best = others.index(theirs := min(others))
    return (
        f"| {row.work}{row.note(ours)} | {row.baselines[best].name} | {theirs * 1e3:,.1f} "
        f"| {ours * 1e3:,.2f} | {theirs / ours:.1f} | {row.target or ''} "
        f"| {memory[best + 1]:.0f} / {memory[0]:.0f} |"
    )
