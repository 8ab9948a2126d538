"""From a detector's and its baselines' scores of the test side to metrics, tables and verdicts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.special import betaincinv
from sklearn.metrics import roc_curve

from bitexp.analysis.ranking import MEASURES, RANKING_MEASURES, resampled_measures, with_interval
from bitexp.bits.packed import Bits
from bitexp.bits.rdm import compare_rdms, cosine_rdm, hamming_rdm
from bitexp.detection.methods import BASELINES, OURS
from bitexp.detection.samples import Kind, Samples, Version
from bitexp.records import FlaggedRow, Record, finite
from bitexp.stability.changes import HARMLESS
from bitexp.store import digest_bytes

_RDM_PAIRS = 250
_COMPARED = ("accuracy", "auroc", "caught")
# noise_flagged is for the attacks' own noise twins.
_HARMLESS_METRICS = {name: f"{'random_' * (name == 'noise')}{name}_flagged" for name in HARMLESS}
FALSE_ALARMS = (
    *("clean_flagged", "noise_flagged", *_HARMLESS_METRICS.values(), "unseen_classes_flagged"),
)
_ESTIMATES = (
    *(f"{method}_{name}" for method in (OURS, *BASELINES) for name in MEASURES),
    *(f"bits_minus_{baseline}_{name}" for baseline in BASELINES for name in _COMPARED),
    *FALSE_ALARMS,
)
DETECTION_METRICS = (
    *(name + end for name in _ESTIMATES for end in ("", "_low", "_high")),
    *("attack_success", "noise_success", "median_l2", "train_pairs", "test_pairs", "evasion_rate"),
    *("latent_noise_flagged", "latent_clean_flagged", "rdm_pearson", "rdm_spearman", "rdm_cka"),
)


def share_with_interval(
    name: str, events: np.ndarray, sources: np.ndarray | None = None
) -> dict[str, float]:
    """The share of events that happened, with its exact 95% (Clopper-Pearson) interval.

    Events of one source image are not independent, so the interval counts only the ``sources``.
    """
    if not len(events):
        return {}
    share, total = np.mean(events), len(events if sources is None else np.unique(sources))
    count = share * total
    low = betaincinv(count, total - count + 1, 0.025) if share > 0 else 0
    high = betaincinv(count + 1, total - count, 0.975) if share < 1 else 1
    return finite({name: share, f"{name}_low": low, f"{name}_high": high})


def flagged_share(
    name: str, scores: np.ndarray, sources: np.ndarray | None = None
) -> dict[str, float]:
    """The share of scores above zero, with its interval."""
    return share_with_interval(name, scores > 0, sources)


@dataclass(frozen=True)
class Scored:
    """The test side's kept samples. Their ``versions`` are positions in ``versions``."""

    test: Samples
    versions: Sequence[Version]
    seed: int
    # The baselines' scores are the same for every k.
    _resampled: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)

    @cached_property
    def paired(self) -> np.ndarray:
        """The attacked images and their clean ones, on which the measures are taken."""
        test = self.test
        has_twin = np.isin(test["sources"], test["sources"][test.truth])
        return test.truth | (has_twin & (test["kinds"] == Kind.CLEAN))

    def _measures(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        key, rows = digest_bytes(scores), self.paired
        if key not in self._resampled:
            self._resampled[key] = resampled_measures(
                self.test.truth[rows], scores[rows], self.test["sources"][rows], self.seed
            )
        return self._resampled[key]

    def record(
        self, scores: Mapping[tuple[str, str], tuple[np.ndarray, bool]], *, attempts: int
    ) -> Record:
        """``scores`` are by the attack left out and the method, and say if zero is a threshold."""
        test, rows = self.test, self.paired
        arrays = {name: test[name] for name in ("sources", "kinds", "versions")}
        record, measured = Record(arrays=arrays, tables={"flagged": []}), {}
        for (left_out, method), (values, has_threshold) in scores.items():
            if has_threshold:
                record.tables["flagged"] += self._flagged_rows(left_out, method, values)
            if not left_out:
                names = MEASURES if has_threshold else RANKING_MEASURES
                measured[method] = {name: self._measures(values)[name] for name in names}
                for name, resamples in measured[method].items():
                    record.metrics |= finite(with_interval(f"{method}_{name}", resamples))
                if has_threshold:
                    # A bootstrap would give [1, 1] where every attack is caught.
                    attacked = values[test.truth], test["sources"][test.truth]
                    record.metrics |= flagged_share(f"{method}_caught", *attacked)
                arrays[f"{method}_scores"] = values
                arrays[f"{method}_roc"] = np.stack(roc_curve(test.truth[rows], values[rows])[:2])
        for kind in (Kind.CLEAN, Kind.NOISE):
            flagged = arrays["latent_scores"][test["kinds"] == kind] > 0
            record.metrics[f"latent_{kind.name.lower()}_flagged"] = float(flagged.mean())
        if OURS in measured:
            record.absorb(_verdicts(measured))
            ours = arrays[f"{OURS}_scores"]
            evaded = test.truth & test["fooled"] & (ours <= 0)
            record.metrics |= self._false_alarms(ours) | {"evasion_rate": evaded.sum() / attempts}
        return record

    def _false_alarms(self, scores: np.ndarray) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for kind in (Kind.CLEAN, Kind.NOISE):
            rows, name = self.test["kinds"] == kind, f"{kind.name.lower()}_flagged"
            metrics |= flagged_share(name, scores[rows], self.test["sources"][rows])
        for index, version in enumerate(self.versions):
            if version.kind == Kind.HARMLESS:
                own = scores[self.test["versions"] == index]
                metrics |= flagged_share(_HARMLESS_METRICS[version.name], own)
        return metrics

    def _flagged_rows(self, left_out: str, method: str, scores: np.ndarray) -> list[FlaggedRow]:
        """A row for each version, or only for those of the attack that was left out."""
        rows = []
        for index, version in enumerate(self.versions):
            own = scores[self.test["versions"] == index]
            is_attack = version.kind == Kind.ATTACKED
            if len(own) and (not left_out or (is_attack and version.name.split()[0] == left_out)):
                share, low, high = flagged_share("", own).values()
                rows.append(
                    FlaggedRow(
                        images=str(version),
                        is_attack=is_attack,
                        left_out=bool(left_out),
                        method=method,
                        count=len(own),
                        flagged=share,
                        low=low,
                        high=high,
                    )
                )
        return rows


def _verdicts(measured: Mapping[str, Mapping[str, np.ndarray]]) -> Record:
    """The paired differences from each baseline. A verdict follows the AUROC's interval."""
    record = Record()
    for baseline in (name for name in BASELINES if name in measured):
        for name in (name for name in _COMPARED if name in measured[baseline]):
            difference = measured[OURS][name] - measured[baseline][name]
            record.metrics |= finite(with_interval(f"bits_minus_{baseline}_{name}", difference))
        low, high = (record.metrics[f"bits_minus_{baseline}_auroc_{e}"] for e in ("low", "high"))
        verdict = "bits better" if low > 0 else f"{baseline} better" if high < 0 else "inconclusive"
        record.tags[verdict_tag(baseline)] = verdict
    return record


def verdict_tag(baseline: str) -> str:
    """The tag that holds the verdict against a baseline. The paper's is the embedding."""
    return "bitexp.verdict" if baseline == "latent" else f"bitexp.verdict.{baseline}"


def rdm_record(test: Samples, chosen: Bits) -> Record:
    """The RDMs of some test pairs' selected bits and embeddings, and how alike they are."""
    has_twin = np.isin(test["sources"], test["sources"][test.truth])
    kinds = (np.flatnonzero(has_twin & (test["kinds"] == k)) for k in (Kind.CLEAN, Kind.ATTACKED))
    rows = np.concatenate([members[:: -(-len(members) // _RDM_PAIRS)] for members in kinds])
    rdms = {"rdm_bits": hamming_rdm(chosen[rows]), "rdm_latent": cosine_rdm(test["latent"][rows])}
    arrays = {name: rdm.astype(np.float16) for name, rdm in rdms.items()}
    metrics = finite(compare_rdms(*rdms.values()), "rdm_")
    return Record(metrics=metrics, arrays=arrays | {"rdm_kinds": test["kinds"][rows]})
