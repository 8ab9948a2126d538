"""The job that trains a stack of networks and scores them."""

import time
from dataclasses import asdict, dataclass
from functools import lru_cache

import torch

from bitexp.data.digits import DigitSource
from bitexp.devices import choose_device
from bitexp.errors import InputError
from bitexp.experiments.base import Progress
from bitexp.experiments.replicated import put_failure
from bitexp.measures.digit_network import Scoring, Side, score_network
from bitexp.models.stack.epochs import Form, best_form
from bitexp.models.stack.network import Network, Plan
from bitexp.store import Store, make_key

CHECKPOINT_SECONDS = 20.0


def network_key(data_digest: str, plan: Plan, scoring: Scoring) -> str:
    """The key of a network's record."""
    return make_key("network", training=_training_key(data_digest, plan), **asdict(scoring))


def _training_key(data_digest: str, plan: Plan) -> str:
    return make_key("training", data=data_digest, **asdict(plan))


@lru_cache(maxsize=1)
def _form(source: DigitSource, device: str) -> Form:
    data = source.load()
    return best_form(data.train_images, data.train_labels, len(data.classes), device)


@lru_cache(maxsize=1)
def _sides(source: DigitSource, device: str) -> tuple[Side, Side]:
    data = source.load()
    return (
        Side(torch.from_numpy(data.train_images).to(device).float().div_(255), data.train_labels),
        Side(torch.from_numpy(data.test_images).to(device).float().div_(255), data.test_labels),
    )


@dataclass(frozen=True)
class TrainAndScore:
    """A network's entry holds its latest checkpoint, and in the end its finished state."""

    source: DigitSource
    data_digest: str
    plans: list[Plan]
    scoring: Scoring
    device: str

    @property
    def units(self) -> int:
        """Its networks."""
        return len(self.plans)

    def run(self, store: Store, progress: Progress) -> None:
        """Trains on from any checkpoints, and stores each network's record."""
        data, device = self.source.load(), choose_device(self.device)
        if data.digest != self.data_digest:
            raise InputError(f"{self.source.location} changed while it was in use")
        networks = [self._resume(store, plan) for plan in self.plans]
        if live := [network for network in networks if not network.is_done(len(data.train_labels))]:
            self._train(store, live, device, progress)
        sides = _sides(self.source, device)
        for network in networks:
            key = network_key(self.data_digest, network.plan, self.scoring)
            try:
                record = score_network(network, *sides, data.classes, self.scoring)
            except InputError as error:
                put_failure(store, key, self.source.sweep, error)
                continue
            record.key = key
            store.put_record(record)

    def _resume(self, store: Store, plan: Plan) -> Network:
        key, data = _training_key(self.data_digest, plan), self.source.load()
        if key in store:
            return Network.restore(plan, *store.get(key))
        return Network.initial(plan, data.train_images.shape[1], len(data.classes))

    def _train(
        self, store: Store, networks: list[Network], device: str, progress: Progress
    ) -> None:
        from bitexp.models.stack.module import NetworkStack

        form, saved = _form(self.source, device), time.monotonic()

        def after_epoch(retired: list[Network], live: list[Network]) -> None:
            nonlocal saved
            due = time.monotonic() - saved >= CHECKPOINT_SECONDS
            for network in retired + live if due else retired:
                store.put(_training_key(self.data_digest, network.plan), *network.dump())
            saved = time.monotonic() if due else saved
            progress(self.units - sum(1 - _share_done(n, len(form.labels)) for n in live))

        NetworkStack(form, networks, after_epoch).fit(device)


def _share_done(network: Network, images: int) -> float:
    """Exact for a fixed length. Under a stop rule it is a guess, which only ever rises."""
    if network.plan.epochs:
        return network.epoch / network.plan.epochs
    steps = network.epoch * network.plan.steps_per_epoch(images)
    return steps / (steps + 3000)
