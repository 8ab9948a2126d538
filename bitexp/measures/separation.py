"""How well each layer's bits separate the classes, by the Fiedler partition and by a probe."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from bitexp.analysis.groups import Comparison, group_names, parse_comparisons
from bitexp.analysis.partition import partition_records
from bitexp.analysis.tracing_back import assignments, located_bits, misassigned
from bitexp.data.imagenet import find_class
from bitexp.data.labelled import Source, pictures_of
from bitexp.errors import InputError, NotApplicableError
from bitexp.measures.analysis import Analysis
from bitexp.models.layers import Tap
from bitexp.pipeline.steps import Pipeline
from bitexp.records import NOT_ENOUGH_DATA, Record
from bitexp.settings.measures import Laplacian

_AVERAGED = (
    *("fiedler_accuracy", "fiedler_train_accuracy", "fiedler_chance_accuracy"),
    "probe_accuracy",
)
_MOST_PARTITIONS_SHOWN = 3


def members(comparison: Comparison, sources: Sequence[Source]) -> list[Source]:
    """The images of a comparison's classes."""
    classes = {name for group in comparison for name in group}
    return [source for source in sources if source.label in classes]


def partition(
    pipeline: Pipeline,
    tap: Tap,
    comparison: Comparison,
    names: list[str],
    sources: list[Source],
    laplacian: Laplacian,
    ks: Sequence[int],
) -> list[Record]:
    """A record for each k of one comparison at one layer, whose bits must have been filled."""
    group_of = {label: index for index, group in enumerate(comparison) for label in group}
    records = partition_records(
        pipeline.bits(pictures_of(sources), tap),
        np.array([group_of[source.label] for source in sources]),
        np.array([source.is_test for source in sources]),
        [min(k, tap.size) for k in ks],
        pipeline.seed,
        laplacian=laplacian,
    )
    tested = [source for source in sources if source.is_test]
    for record in records:
        record.tables["assignments"] = assignments(record, tested, names)
        record.absorb(located_bits(record.arrays["selected_bits"], tap.layout))
    return records


def comparisons_of(analysis: Analysis) -> list[Comparison]:
    """The named groups, or seeded pairs of classes, or every class as a group."""
    options = analysis.options
    sides = (set(analysis.class_of[analysis.is_test == side].tolist()) for side in (False, True))
    present = [analysis.classes[index] for index in sorted(set.intersection(*sides))]

    def find(name: str) -> str:
        if (found := find_class(name, analysis.classes)) not in present:
            raise InputError(f"the class {found} needs both training and test images")
        return found

    if options.groups is None and len(present) < 2:
        raise NotApplicableError(f"{NOT_ENOUGH_DATA}: two classes need five images each")
    if options.groups is not None or options.class_pairs is None:
        return parse_comparisons(options.groups, present, find)
    pairs = list(combinations(present, 2))
    chosen = np.random.default_rng(options.seed).permutation(len(pairs))[: options.class_pairs]
    return [tuple((name,) for name in pairs[index]) for index in sorted(chosen)]


def check(analysis: Analysis) -> None:
    """Refuses layers and classes that are not there."""
    analysis.subject.choose_taps(analysis.options.layers)
    comparisons_of(analysis)


def measure(analysis: Analysis) -> Record:
    """Means over the comparisons at each layer. The plain metrics are the deepest layer's."""
    options, pipeline = analysis.options, analysis.pipeline
    taps = analysis.subject.choose_taps(options.layers)
    deepest = analysis.subject.deepest(taps)
    comparisons = {each: members(each, analysis.sources) for each in comparisons_of(analysis)}
    names = {each: group_names(each, analysis.classes) for each in comparisons}
    used = [source.picture for sources in comparisons.values() for source in sources]
    pipeline.fill(used, wanted=[*taps, *analysis.by_products])
    whole = Record(tables={"layers": [], "assignments": []})
    for tap in taps:
        records = {
            " vs ".join(names[each]): partition(
                pipeline, tap, each, names[each], sources, options.laplacian, [options.k]
            )[0]
            for each, sources in comparisons.items()
        }
        means = _add_layer(whole, tap, min(options.k, tap.size), records)
        if tap == deepest:
            whole.metrics |= means
            shown = {
                name: (record.tables["assignments"], [s for s in sources if s.is_test])
                for (name, record), sources in zip(
                    records.items(), comparisons.values(), strict=True
                )
            }
            worst = sorted(shown, key=lambda name: records[name].metrics.get(_AVERAGED[0], 1))
            worst_shown = {name: shown[name] for name in worst[:_MOST_PARTITIONS_SHOWN]}
            whole.absorb(misassigned(worst_shown, pipeline.framing))
            whole.absorb(located_bits(records[worst[0]].arrays["selected_bits"], tap.layout))
            whole.tags["bitexp.selected_bits"] = f"{worst[0]} at layer {tap.position}"
    whole.tables["comparisons"] = [{"groups": " vs ".join(each)} for each in names.values()]
    whole.notes = _by_layer(whole.notes)
    return whole


def _add_layer(whole: Record, tap: Tap, k: int, records: dict[str, Record]) -> dict[str, float]:
    """Adds one layer's partitions to the record, and returns their mean accuracies."""
    means: Any = {
        name: float(np.mean(values))
        for name in _AVERAGED
        if (values := [each.metrics[name] for each in records.values() if name in each.metrics])
    }
    whole.tables["layers"].append({"layer": tap.position, "name": tap.name, "k": k, **means})
    for name in means.keys() & {"fiedler_accuracy", "probe_accuracy"}:
        whole.metrics[f"{name}_layer_{tap.position}"] = means[name]
    for label, record in records.items():
        whole.notes += [f"{tap.position}: {note}" for note in record.notes]
        for row in record.tables["assignments"]:
            whole.tables["assignments"].append({"partition": label, "layer": tap.position, **row})
    return means


def _by_layer(notes: list[str]) -> list[str]:
    """Each note once, after the layers that it is about."""
    layers: dict[str, dict[str, None]] = {}
    for layer, _, note in (each.partition(": ") for each in notes):
        layers.setdefault(note, {})[layer] = None
    return [f"Layer {', '.join(each)}: {note}" for note, each in layers.items()]
