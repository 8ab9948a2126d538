"""What the experiments that train networks share: a trial is the mean of its replicates."""

from abc import abstractmethod
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from bitexp.analysis import convergence
from bitexp.errors import listing, one_line
from bitexp.experiments.base import Experiment
from bitexp.records import FAILURE_TAG, Point, Record, finite
from bitexp.store import Store, make_key

TRIAL_METRICS = ("networks", "converged_networks", "failed_networks", "finished", "converged")
_CURVE_POINTS = 60
_OF_ALL_NETWORKS = ("finished", "converged", "smearing_shuffled")


def _failure_key(network_key: str, attempt: str) -> str:
    return make_key("failure", network=network_key, attempt=attempt)


def put_failure(store: Store, network_key: str, attempt: str, error: Exception) -> None:
    """Stands for a network until the sweep ends. The cause may pass, so the next tries again."""
    store.put(_failure_key(network_key, attempt), {}, one_line(error))


@dataclass(frozen=True, kw_only=True)
class Replicated(Experiment):
    """Its points have ``replicates``. ``attempt`` is new for each sweep."""

    attempt: str

    @abstractmethod
    def network_key(self, point: Point, replicate: int) -> str:
        """The key of one network's record. It does not depend on how many there are."""

    def network(self, point: Point, replicate: int) -> Record:
        """The record of a network that has been scored."""
        return self.store.get_record(self.network_key(point, replicate))

    @abstractmethod
    def run_params(self, point: Point) -> Point:
        """What a network's run shows of how it was trained, besides its number."""

    @abstractmethod
    def learning_notes(self, networks: list[Record]) -> list[str]:
        """Says which of the networks that did not fail are left out of the means, and why."""

    def is_scored(self, point: Point, replicate: int) -> bool:
        """Whether the store holds all that ``network`` needs."""
        return self.network_key(point, replicate) in self.store

    def _is_settled(self, point: Point, replicate: int) -> bool:
        return (
            self.is_scored(point, replicate)
            or _failure_key(self.network_key(point, replicate), self.attempt) in self.store
        )

    def missing(self, points: list[Point]) -> list[tuple[Point, int]]:
        """The points and numbers of the networks that are still to be made."""
        networks = [(point, number) for point in points for number in range(point["replicates"])]
        return [network for network in networks if not self._is_settled(*network)]

    def is_done(self, point: Point) -> bool:
        """Whether every network of the trial has been scored or has failed."""
        return all(self._is_settled(point, n) for n in reversed(range(point["replicates"])))

    def _failures(self, point: Point) -> dict[int, str]:
        """Replicate -> the reason that it failed."""
        reasons = {}
        for number in range(point["replicates"]):
            key = self.network_key(point, number)
            if (failure := _failure_key(key, self.attempt)) in self.store:
                reasons[number] = self.store.get(failure)[1]
        return reasons

    def key(self, point: Point) -> str:
        """The first network's key stands for all, which differ only in their number."""
        return make_key(
            "replicates",
            first_network=self.network_key(point, 0),
            replicates=point["replicates"],
            failures=self._failures(point),
        )

    def record(self, point: Point) -> Record:
        """The trial, with its networks as children."""
        params, failures, networks = self.run_params(point), self._failures(point), []
        numbers = {n: float(v) for n, v in params.items() if n != "seed" and not isinstance(v, str)}
        name, family = self.trial_name(point), self.network_key(point, 0)
        for number in range(point["replicates"]):
            if reason := failures.get(number):
                key = make_key("failure", network=self.network_key(point, number), reason=reason)
                network = Record(key=key, metrics={"failed": 1.0}, tags={FAILURE_TAG: reason})
            else:
                network = self.network(point, number)
            # The digest tells apart networks that differ only in a setting that is not swept.
            network.name = f"{family[:4]} {name} #{number} {params.get('protocol', '')}".rstrip()
            network.params = params | {"replicate": number}
            states = {
                "finished": convergence.has_finished(network),
                "converged": convergence.has_converged(network),
            }
            network.metrics = finite(network.metrics | numbers | states)
            network.tags["bitexp.family"] = family
            networks.append(network)
        trial = Record(children=networks, notes=_failure_notes(failures))
        if scored := [network for network in networks if not convergence.has_failed(network)]:
            trial.notes += sorted({note for network in scored for note in network.notes})
            trial.notes += self.learning_notes(scored)
            trial.absorb(_curves_of(scored))
        else:
            trial.tags[FAILURE_TAG] = failures[0]
        trial.metrics = _means_of(networks) | numbers
        return trial


def _failure_notes(failures: dict[int, str]) -> list[str]:
    by_reason = defaultdict(list)
    for number, reason in failures.items():
        by_reason[reason].append(f"#{number}")
    return [f"Failed: {listing(names)}: {reason}." for reason, names in by_reason.items()]


def _means_of(networks: list[Record]) -> dict[str, float]:
    """Means over the networks that count. The shares finished and converged are of them all."""
    counted = convergence.counted(networks)
    controls = convergence.counted(networks, convergence.CONTROL)
    means = {}
    for name in dict.fromkeys(name for network in networks for name in network.metrics):
        if name in _OF_ALL_NETWORKS:
            among = networks
        else:
            among = controls if name.startswith(convergence.CONTROL) else counted
        if values := [network.metrics[name] for network in among if name in network.metrics]:
            means[name] = float(np.mean(values))
    return means | {
        "networks": len(networks),
        "converged_networks": sum(map(convergence.has_converged, networks)),
        "failed_networks": sum(map(convergence.has_failed, networks)),
    }


def _curves_of(networks: list[Record]) -> Record:
    """One network's arrays, every network's attack curves, and the mean learning curves."""
    first = (convergence.counted(networks) or networks)[0]
    curves = Record(arrays={name: array for name, array in first.arrays.items() if "/" not in name})

    def of_each(name: str) -> list[np.ndarray]:
        return [network.arrays[name] for network in networks if len(network.arrays.get(name, ()))]

    for name in ("fgsm_curve", "strong_curve"):
        if rows := of_each(name):
            curves.arrays[f"{name}s"] = np.stack(rows)
    for name in ("train_loss", "stop_check"):
        if rows := of_each(name):
            epochs = np.unique(np.geomspace(1, max(map(len, rows)), _CURVE_POINTS).round())
            curves.histories[name] = [
                (epoch, float(np.mean([row[epoch - 1] for row in rows if len(row) >= epoch])))
                for epoch in map(int, epochs)
            ]
    return curves
