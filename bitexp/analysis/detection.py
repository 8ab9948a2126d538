"""Fitting the detector and its baselines on one side of a split, and scoring on the other."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import roc_curve

from bitexp.analysis.detector_features import FEATURES, Fitting
from bitexp.analysis.ranking import resampled_measures, with_interval
from bitexp.analysis.views import Samples, Twins, View
from bitexp.bits.detector import BitDetector
from bitexp.bits.packed import Bits
from bitexp.bits.rdm import compare_rdms, cosine_rdm, hamming_rdm
from bitexp.bits.selection import select_bits
from bitexp.records import NOT_ENOUGH_DATA, Record, finite, grouped

FEWEST_PAIRS = 10
_RDM_PAIRS = 250
_COMPARED = ("accuracy", "auroc")
_ESTIMATES = [f"{method}_{name}" for method, each in FEATURES.items() for name in each.measures]
_ESTIMATES += [f"bits_minus_latent_{name}" for name in _COMPARED]
DETECTION_METRICS = (
    *(name + end for name in _ESTIMATES for end in ("", "_low", "_high")),
    *("attack_success", "noise_success", "median_l2", "train_pairs", "test_pairs", "evasion_rate"),
    *("noise_flagged", "clean_flagged", "latent_noise_flagged", "latent_clean_flagged"),
    *("rdm_pearson", "rdm_spearman", "rdm_cka"),
)


@dataclass(frozen=True)
class DetectionOptions:
    """The settings of ``bitexp detect`` that decide how a detector is fitted."""

    pairs: str = "fooled"
    negatives: str = "clean"
    selection: str = "shared"
    seed: int = 0


@dataclass
class Detection:
    """``labels`` and ``is_test`` describe the source images, which are the rows of every view."""

    clean: View
    labels: np.ndarray
    is_test: np.ndarray
    options: DetectionOptions

    def samples(self, attacks: Sequence[Twins], *, test: bool, noise: bool) -> Samples:
        """The kept pairs of one side, with their noise twins if asked."""
        side = self.is_test == test
        return Samples.paired(self.clean, attacks, side, self.options.pairs, noise=noise)

    def records(self, attacks: Sequence[Twins], ks: Sequence[int]) -> list[Record]:
        """One record for each k, of a detector for the attacks pooled."""
        with_noise = self.options.negatives == "clean+noise"
        train = self.samples(attacks, test=False, noise=with_noise)
        test = self.samples(attacks, test=True, noise=True)
        shared = self._attack_metrics(attacks) | {
            "train_pairs": float(train.truth.sum()),
            "test_pairs": float(test.truth.sum()),
        }
        if min(np.sum(side.kinds == Samples.CLEAN) for side in (train, test)) < FEWEST_PAIRS:
            note = (
                f"{NOT_ENOUGH_DATA}: {train.truth.sum()} training and {test.truth.sum()} test "
                f"pairs were kept, and each side needs {FEWEST_PAIRS} source images"
            )
            return [Record(metrics=dict(shared), notes=[note]) for _ in ks]

        weights = "balanced" if with_noise or len(attacks) > 1 else None
        clean_side = self.clean.latent[~self.is_test], self.labels[~self.is_test]
        fitting = Fitting(train, weights, *clean_side)
        baselines = {name: f.score(fitting, test) for name, f in FEATURES.items() if f.score}
        resampled = {name: self._resampled(test, scores) for name, scores in baselines.items()}
        records = []
        for k in ks:
            record = Record(metrics=dict(shared))
            scores, chosen = self._fit_bits(train, test, k, weights, record)
            measured = resampled | {"svm": self._resampled(test, scores)}
            record.absorb(_scores_record(test, baselines | {"svm": scores}, measured))
            record.absorb(_rdm_record(test, chosen))
            record.metrics["evasion_rate"] = self._evasion_rate(attacks, scores[test.truth])
            records.append(record)
        return records

    def _attack_metrics(self, attacks: Sequence[Twins]) -> dict[str, float]:
        tried = sum(twins.tried.sum() for twins in attacks) or np.nan
        distances = np.concatenate([t.attacked.distance[t.attacked.distance > 0] for t in attacks])
        by_noise = (t.noise.prediction[t.tried] != self.clean.prediction[t.tried] for t in attacks)
        return finite(
            {
                "attack_success": sum(t.fooled(self.clean).sum() for t in attacks) / tried,
                "noise_success": sum(changed.sum() for changed in by_noise) / tried,
                "median_l2": np.median(distances) if len(distances) else None,
            }
        )

    def _evasion_rate(self, attacks: Sequence[Twins], scores: np.ndarray) -> float:
        """The share of attempts on test images that fool the model and are not flagged."""
        kept = (twins.kept(self.clean, self.options.pairs) & self.is_test for twins in attacks)
        fooled = np.concatenate(
            [t.fooled(self.clean)[rows] for t, rows in zip(attacks, kept, strict=True)]
        )
        return float(
            np.sum(fooled & (scores <= 0)) / sum((t.tried & self.is_test).sum() for t in attacks)
        )

    def _fit_bits(
        self, train: Samples, test: Samples, k: int, weights: str | None, record: Record
    ) -> tuple[np.ndarray, Bits]:
        """The test scores and the test side's selected bits. The record gets what was fitted."""
        detector = BitDetector(k, class_weight=weights)
        if self.options.selection == "shared":
            detector.fit(train.bits, train.truth)
            record.arrays |= grouped("detector", detector.to_arrays())
            record.arrays["selected_bits"] = detector.columns_
            return detector.decision_function(test.bits), test.bits.take(detector.columns_)
        clean_columns, attacked_columns = (
            select_bits(train.bits[rows], self.labels[train.sources[rows]], k)
            for rows in (train.kinds == Samples.CLEAN, train.truth)
        )

        def own_columns(side: Samples) -> Bits:
            is_clean = (side.kinds == Samples.CLEAN)[:, None]
            clean, attacked = side.bits.take(clean_columns), side.bits.take(attacked_columns)
            return Bits(np.where(is_clean, clean.packed, attacked.packed), k)

        record.tags["bitexp.leaking"] = "true"
        record.notes.append("Leaking: clean and attacked images were read through different bits.")
        record.arrays |= {
            "selected_bits": clean_columns,
            "selected_attacked_bits": attacked_columns,
        }
        chosen = own_columns(test)
        return detector.fit(own_columns(train), train.truth).decision_function(chosen), chosen

    def _resampled(self, test: Samples, scores: np.ndarray) -> dict[str, np.ndarray]:
        rows = test.kinds != Samples.NOISE
        return resampled_measures(
            test.truth[rows], scores[rows], test.sources[rows], self.options.seed
        )


def _scores_record(
    test: Samples, scores: dict[str, np.ndarray], measured: dict[str, dict[str, np.ndarray]]
) -> Record:
    metrics: dict[str, float] = {}
    arrays = {"sources": test.sources, "kinds": test.kinds}
    paired = test.kinds != Samples.NOISE
    for method, features in FEATURES.items():
        for name in features.measures:
            metrics |= with_interval(f"{method}_{name}", measured[method][name])
        arrays[f"{method}_scores"] = scores[method]
        arrays[f"{method}_roc"] = np.stack(
            roc_curve(test.truth[paired], scores[method][paired])[:2]
        )
    for name in _COMPARED:
        difference = measured["svm"][name] - measured["latent"][name]
        metrics |= with_interval(f"bits_minus_latent_{name}", difference)
    for method, prefix in (("svm", ""), ("latent", "latent_")):
        for name, kind in (("noise", Samples.NOISE), ("clean", Samples.CLEAN)):
            metrics[f"{prefix}{name}_flagged"] = np.mean(scores[method][test.kinds == kind] > 0)
    low, high = (metrics[f"bits_minus_latent_accuracy_{end}"] for end in ("low", "high"))
    verdict = "bits better" if low > 0 else "latent better" if high < 0 else "inconclusive"
    return Record(metrics=finite(metrics), arrays=arrays, tags={"bitexp.verdict": verdict})


def _rdm_record(test: Samples, chosen: Bits) -> Record:
    kinds = (np.flatnonzero(test.kinds == kind) for kind in (Samples.CLEAN, Samples.ATTACKED))
    rows = np.concatenate([members[:: -(-len(members) // _RDM_PAIRS)] for members in kinds])
    rdms = {"rdm_bits": hamming_rdm(chosen[rows]), "rdm_latent": cosine_rdm(test.latent[rows])}
    arrays = {name: rdm.astype(np.float16) for name, rdm in rdms.items()}
    metrics = finite(compare_rdms(*rdms.values()), "rdm_")
    return Record(metrics=metrics, arrays=arrays | {"rdm_kinds": test.kinds[rows]})
