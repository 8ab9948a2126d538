"""Fitting a detector and its baselines on one side of a split, and scoring the other side."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bitexp.detection.calibration import threshold_for
from bitexp.detection.design import FEWEST_PAIRS, Design
from bitexp.detection.detector import Detector
from bitexp.detection.methods import (
    BASELINES,
    FEATURES,
    LEAKING,
    OURS,
    Fitting,
    Method,
    Scorer,
    SeparateBits,
)
from bitexp.detection.results import Scored, flagged_share, rdm_record
from bitexp.detection.samples import CLEAN, Kind, Samples, Version
from bitexp.errors import NotApplicableError
from bitexp.records import NOT_ENOUGH_DATA, Record, finite, grouped
from bitexp.store import digest

_UNSEEN_SHARE = 0.2


@dataclass(frozen=True)
class _Fitted:
    """A scorer whose scores are above zero where it flags, if it ``has_threshold``."""

    scorer: Scorer
    has_threshold: bool
    threshold: float = 0.0

    def __call__(self, samples: Samples) -> np.ndarray:
        return self.scorer(samples) - self.threshold


# The attack that was left out of fitting or else "", the method, and its k or else 0.
_Name = tuple[str, str, int]


@dataclass(frozen=True)
class Detection:
    """``load`` gives the samples of a version of some source images."""

    design: Design
    load: Callable[[Version, np.ndarray], Samples]

    @cached_property
    def _versions(self) -> list[Version]:
        return list(self.design.needs())

    def _parts(self, wanted: Mapping[Version, np.ndarray]) -> Iterator[tuple[Version, Samples]]:
        """Each version's samples. ``kept`` marks those that count under the setting ``pairs``."""
        predictions, kept = np.zeros(len(self.design.labels), np.int64), {}
        for version, mask in wanted.items():
            if not len(rows := np.flatnonzero(mask)):
                continue
            part = self.load(version, rows)
            if version == CLEAN:
                predictions[rows] = part["prediction"]
            fooled = (part["distance"] > 0) & (part["prediction"] != predictions[rows])
            if version.kind == Kind.ATTACKED:
                kept[version.name] = (
                    fooled if self.design.options.pairs == "fooled" else part["distance"] > 0
                )
            is_twin = version.kind in (Kind.ATTACKED, Kind.NOISE)
            part.values.update(
                sources=rows,
                kinds=np.full(len(rows), int(version.kind)),
                versions=np.full(len(rows), self._versions.index(version)),
                fooled=fooled,
                kept=kept[version.name] if is_twin else np.ones(len(rows), bool),
            )
            yield version, part

    def _training(self) -> tuple[Fitting, Samples]:
        """The kept pairs with the negatives, and what became of every attempt."""
        parts, attempts = [], []
        for version, part in self._parts(self.design.training()):
            if version == CLEAN:
                clean = part["sources"], part["latent"]
            attempts.append(_outline(part))
            parts.append(part.take(part["kept"]))
        attacked = [part["sources"] for part in parts if part.truth.any()]
        parts[0] = parts[0].take(np.isin(parts[0]["sources"], np.concatenate([[], *attacked])))
        fitting = Fitting(Samples.concatenate(parts), self.design.labels, *clean)
        return fitting, Samples.concatenate(attempts)

    def _clean(self, mask: np.ndarray) -> Samples | None:
        return next((part for _, part in self._parts({CLEAN: mask})), None)

    def _fit(self, method: Method, fitting: Fitting, calibration: Samples | None) -> _Fitted:
        scorer, rate = method.fit(fitting), self.design.options.false_positive_rate
        if calibration is None or rate is None:
            return _Fitted(scorer, method.has_own_threshold)
        threshold = threshold_for(scorer(calibration), rate)
        if isinstance(scorer, Detector):
            return _Fitted(scorer.raised(threshold), True)
        return _Fitted(scorer, True, threshold)

    @property
    def _ours(self) -> Method:
        options = self.design.options
        is_leaking = (options.features, options.selection) == ("selected", "separate")
        return LEAKING if is_leaking else FEATURES[options.features]

    def _fit_all(self, fitting: Fitting, ks: Sequence[int]) -> dict[_Name, _Fitted]:
        train, calibration = fitting.samples, self._clean(self.design.calibrating)
        methods = {(name, 0): method for name, method in BASELINES.items()}
        methods |= {(OURS, k): self._ours for k in ks}
        methods = {key: method for key, method in methods.items() if method.needs in train.values}
        fitted = {
            ("", name, k): self._fit(method, replace(fitting, k=k), calibration)
            for (name, k), method in methods.items()
        }
        families = np.array([_family(version) for version in self._versions])[train["versions"]]
        attacks = dict.fromkeys(families[train.truth].tolist())
        for attack in attacks if self.design.options.leaves_out and len(attacks) > 1 else ():
            rest = replace(fitting, samples=train.take(families != attack))
            for (name, k), method in methods.items():
                if not method.learns_attacks:
                    fitted[attack, name, k] = fitted["", name, k]
                elif not method.is_ablation:
                    fitted[attack, name, k] = self._fit(method, replace(rest, k=k), calibration)
        return fitted

    def records(self, ks: Sequence[int]) -> list[Record]:
        """One record for each k, of a detector for the attacks pooled. Stability's one k is 0."""
        fitting, attempts = self._training()
        sources = int(np.sum(fitting.samples["kinds"] == Kind.CLEAN))
        shared = Record(metrics={"train_pairs": float(fitting.samples.truth.sum())})
        fitted = self._fit_all(fitting, ks) if sources >= FEWEST_PAIRS else {}
        unseen = {k: self._unseen_classes(fitting, k) for k in ks if ("", OURS, k) in fitted}
        del fitting
        test, scores = self._scored_test_side(fitted)
        learnt_them = self.design.trained_on.keys() == self.design.attacks.keys()
        own_attempts = [*[attempts] * learnt_them, _outline(test)]
        shared.metrics |= _attack_metrics(Samples.concatenate(own_attempts))
        kept = test.take(test["kept"])
        shared.metrics["test_pairs"] = float(kept.truth.sum())
        if min(sources, len(set(kept["sources"][kept.truth].tolist()))) < FEWEST_PAIRS:
            note = (
                f"{NOT_ENOUGH_DATA}: {shared.metrics['train_pairs']:g} training and "
                f"{kept.truth.sum()} test pairs were kept, and each side needs {FEWEST_PAIRS} "
                "source images"
            )
            return [Record(metrics=dict(shared.metrics), notes=[note]) for _ in ks]
        scored, records = Scored(kept, self._versions, self.design.options.seed), []
        for k in ks:
            own = {
                (attack, name): (scores[attack, name, size][test["kept"]], each.has_threshold)
                for (attack, name, size), each in fitted.items()
                if size == (k if name == OURS else 0)
            }
            record = scored.record(own, attempts=int(test.truth.sum()))
            record.absorb(shared)
            if ours := fitted.get(("", OURS, k)):
                record.absorb(_fitted_record(ours.scorer, kept))
                record.absorb(unseen[k] or self._new_test_classes(kept, own["", OURS][0]))
            else:
                record.notes.append("The model has no gates, so only the baselines ran.")
            records.append(record)
        return records

    def _scored_test_side(
        self, fitted: Mapping[_Name, _Fitted]
    ) -> tuple[Samples, dict[_Name, np.ndarray]]:
        """Scores one version at a time, and lets go of its large features."""
        parts, scores = [], {name: list[np.ndarray]() for name in fitted}
        for _, part in self._parts(self.design.testing()):
            results = {
                id(each): each(part) for each in {id(f): f for f in fitted.values()}.values()
            }
            for name, each in fitted.items():
                scores[name].append(results[id(each)])
            small = {name: array for name, array in part.values.items() if "_drift" not in name}
            parts.append(replace(part, values=small))
        return Samples.concatenate(parts), {n: np.concatenate(s) for n, s in scores.items()}

    def scores_of(self, scorers: Sequence[Scorer]) -> tuple[Samples, list[np.ndarray]]:
        """The test pairs, and other detectors' scores of them."""
        pairs = replace(self.design, harmless=())
        fitted = {("", OURS, index): _Fitted(each, True) for index, each in enumerate(scorers)}
        test, scores = replace(self, design=pairs)._scored_test_side(fitted)
        kept = test.take(test["kept"])
        rows = Scored(kept, [], 0).paired
        return kept.take(rows), [each[test["kept"]][rows] for each in scores.values()]

    def _is_new_class(self) -> np.ndarray:
        design = self.design
        return design.is_test & ~np.isin(design.labels, design.labels[~design.is_test])

    def _new_test_classes(self, test: Samples, scores: np.ndarray) -> Record:
        rows = (test["kinds"] == Kind.CLEAN) & self._is_new_class()[test["sources"]]
        return Record(metrics=flagged_share("unseen_classes_flagged", scores[rows]))

    def _unseen_classes(self, fitting: Fitting, k: int) -> Record | None:
        """False alarms of a twin detector on classes held out from it, unless the test has some."""
        design, train = self.design, fitting.samples
        if self._is_new_class().sum() >= FEWEST_PAIRS:
            return None
        classes = set(design.labels[design.fitted].tolist())
        shuffled = sorted(classes, key=lambda name: digest(design.options.seed, "unseen", name))
        is_held = np.isin(design.labels, shuffled[: max(1, round(_UNSEEN_SHARE * len(classes)))])
        try:
            calibrating = design.calibrating_among(~is_held)
            rest = train.take(~(is_held | calibrating)[train["sources"]])
            clean = rest["sources"][rest["kinds"] == Kind.CLEAN]
            needed_classes = 2 if self._ours is LEAKING else 1
            if len(clean) < FEWEST_PAIRS or len(set(design.labels[clean])) < needed_classes:
                raise NotApplicableError("too few images are left to fit on")
        except NotApplicableError:
            return Record(notes=["There are too few images or classes to hold classes out."])
        twin = self._fit(self._ours, replace(fitting, samples=rest, k=k), self._clean(calibrating))
        held = self._clean(is_held & ~design.for_calibration)
        scores = twin(held) if held else np.empty(0)
        return Record(metrics=flagged_share("unseen_classes_flagged", scores))


def _family(version: Version) -> str:
    """An attack's name without its epsilon."""
    return version.name.split()[0] if version.kind in (Kind.ATTACKED, Kind.NOISE) else ""


def _outline(samples: Samples) -> Samples:
    return Samples({name: samples[name] for name in ("kinds", "fooled", "distance")})


def _attack_metrics(attempts: Samples) -> dict[str, float]:
    attacked, noise = (attempts.take(attempts["kinds"] == k) for k in (Kind.ATTACKED, Kind.NOISE))
    distances = attacked["distance"][attacked["distance"] > 0]
    return finite(
        {
            "attack_success": attacked["fooled"].mean() if len(attacked["fooled"]) else None,
            "noise_success": noise["fooled"].mean() if len(noise["fooled"]) else None,
            "median_l2": np.median(distances) if len(distances) else None,
        }
    )


def _fitted_record(scorer: Scorer, test: Samples) -> Record:
    """What was fitted, and for selected bits how their RDM compares with the embedding's."""
    if isinstance(scorer, SeparateBits):
        record = rdm_record(test, scorer.chosen(test))
        record.tags["bitexp.leaking"] = "true"
        record.notes.append("Leaking: clean and attacked images were read through different bits.")
        record.arrays["selected_bits"] = scorer.clean_columns
        record.arrays["selected_attacked_bits"] = scorer.attacked_columns
        return record
    arrays = scorer.to_arrays() if isinstance(scorer, Detector) else {}
    record = Record(arrays=grouped("detector", arrays))
    if "columns" in arrays:
        record.absorb(rdm_record(test, test.bits.take(arrays["columns"])))
        record.arrays["selected_bits"] = arrays["columns"]
    return record
