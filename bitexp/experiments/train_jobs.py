"""The job that trains one replicate of a user's module and measures it."""

import os
import traceback
from dataclasses import dataclass

import numpy as np
import torch

from bitexp.analysis.labels import doubts
from bitexp.attacks.linf import FGSM
from bitexp.data.labelled import load_pixels
from bitexp.data.randomness import sole_randomness
from bitexp.devices import choose_device
from bitexp.experiments.base import Progress
from bitexp.experiments.replicated import put_failure
from bitexp.experiments.train_data import SharedData
from bitexp.experiments.user_code import NamedFunction
from bitexp.measures.analysis import Analysis
from bitexp.measures.strong_attack import StrongAttack
from bitexp.models import own_training
from bitexp.records import Record
from bitexp.store import Store, seed_from

_WITNESSES = 8


@dataclass(frozen=True, kw_only=True)
class TrainAndMeasure:
    """Trained weights have an entry of their own, so that other measures need no training."""

    build: NamedFunction
    data: SharedData
    seed: int
    epochs: int
    batch_size: int | None
    workers: int | None
    strong: StrongAttack
    device: str
    training_key: str
    network_key: str
    attempt: str

    @property
    def units(self) -> int:
        """One network."""
        return 1

    def run(self, store: Store, progress: Progress) -> None:
        """Stores the network's record, or the reason that it has none."""
        device = choose_device(self.device)
        try:
            with sole_randomness(self.seed, torch.device(device)):
                analysis = self._restored(store, device) or self._trained(store, device, progress)
                record = self._measured(analysis)
        except Exception as error:
            if os.environ.get("BITEXP_TRACEBACK"):
                traceback.print_exc()
            put_failure(store, self.network_key, self.attempt, error)
            return
        record.key = self.network_key
        store.put_record(record)

    def _trained(self, store: Store, device: str, progress: Progress) -> Analysis:
        module = own_training.require_lightning(self.build.call(), self.build.name)
        losses = own_training.fit(
            module,
            self.data.sides.train.shuffled(self.batch_size, self.workers),
            epochs=self.epochs,
            seed=seed_from(self.seed, "training"),
            device=device,
            after_epoch=lambda done: progress(done / (self.epochs + 1)),
        )
        weights = own_training.weights_of(module)
        analysis = self.data.examples.analysis(module.to(device))
        store.put(self.training_key, weights, {"losses": losses, "witness": _witness(analysis)})
        return analysis

    def _restored(self, store: Store, device: str) -> Analysis | None:
        """The trained module, unless it is more than its weights and must be trained again."""
        if self.training_key not in store:
            return None
        weights, facts = store.get(self.training_key)
        # Training again must start from the same draws as the first time.
        with sole_randomness(self.seed, torch.device(device)):
            module = self.build.call()
            try:
                module.load_state_dict({k: torch.from_numpy(v) for k, v in weights.items()})
            except RuntimeError:
                return None
            analysis = self.data.examples.analysis(module.to(device))
            is_the_same = np.allclose(_witness(analysis), facts["witness"], rtol=1e-5, atol=1e-6)
        return analysis if is_the_same else None

    def _measured(self, analysis: Analysis) -> Record:
        record = analysis.run()
        if "accuracy" not in record.metrics:
            return record
        rows, pipeline, epsilons = (
            analysis.judged_rows,
            analysis.pipeline,
            analysis.options.epsilons,
        )
        pictures, targets = analysis.pictures(rows), analysis.targets(rows)
        record.metrics["learnt"] = float(not doubts(targets, pipeline.predictions(pictures)))
        if "robustness" in record.metrics:
            record.arrays["fgsm_epsilons"] = record.arrays.pop("epsilons")
            fgsm = pipeline.outcomes(FGSM(0), pictures, targets, epsilons)

            def pixels_of(some: np.ndarray) -> torch.Tensor:
                return load_pixels([pictures[row] for row in some], pipeline.framing)

            with analysis.subject.in_use():
                record.absorb(
                    self.strong.record(analysis.subject, pixels_of, targets, epsilons, fgsm)
                )
        return record


def _witness(analysis: Analysis) -> list:
    """The outputs for a few images, by which a restored module is known to be the trained one."""
    pictures = analysis.pictures(analysis.judged_rows[:_WITNESSES])
    return analysis.subject.logits(load_pixels(pictures, analysis.pipeline.framing)).tolist()
