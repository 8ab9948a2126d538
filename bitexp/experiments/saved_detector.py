"""A logged detector with the model that it reads, ready to score new images."""

import copy
import os
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from bitexp.bits.detector import BitDetector
from bitexp.data.framing import Framing
from bitexp.data.loose_images import LooseImages
from bitexp.detection.calibration import require_images, threshold_for
from bitexp.detection.detector import Detector
from bitexp.detection.samples import Samples
from bitexp.errors import InputError
from bitexp.models.spec import ModelSpec, Preprocessing, forget_models
from bitexp.pipeline.quantities import VERDICT, Quantity, Stability, read_quantities
from bitexp.records import Record, grouped
from bitexp.settings.detectors import DetectorSettings
from bitexp.stability.detector import StabilityDetector
from bitexp.store import Store, digest_bytes
from bitexp.threads import prefetched, spans


class SavedDetector:
    """A detector from ``load_detector``. ``name`` is its trial's."""

    def __init__(
        self,
        trial: Record,
        weights: str | os.PathLike | None = None,
        device: str = "auto",
        model: nn.Module | str | None = None,
    ) -> None:
        if not trial.group("detector"):
            reason = " ".join(trial.notes) or "Give the id of a run of `bitexp detect`."
            raise InputError(f"the run {trial.run_id} holds no detector. {reason}")
        (saved,) = trial.tables["detector"]
        source = saved["model"] if model is None else model
        if source is None:
            raise InputError(
                "the detector was fitted on a live module; pass it as "
                "bitexp.load_detector(run_id, model=...)"
            )
        if saved["framing"] is None:
            raise InputError("the detector was not fitted on pictures, so it cannot score any")
        self.name, self._saved = trial.name, saved
        self._detector = Detector.from_arrays(trial.group("detector"))
        self.framing = Framing.from_parts(saved["framing"])
        file = str(weights) if weights else saved["weights"]
        shape = self.framing.channels, self.framing.height, self.framing.width
        preprocessing = Preprocessing(
            tuple(saved["mean"]), tuple(saved["std"]), data_shape=shape, as_given=True
        )
        spec = ModelSpec.of(source, file, preprocessing, uuid.uuid4().hex)
        loaded = replace(spec, is_verified=True).load()
        forget_models()
        if loaded.subject.weights_digest != saved["weights_digest"]:
            raise InputError(
                f"{file or spec.name} does not hold the weights that the detector was fitted on; "
                "pass the right file with --weights"
            )
        self._taps = tuple(loaded.subject.choose_taps([f".{name}"])[0] for name in saved["layers"])
        self._subject = loaded.placed(device, saved["precision"]).for_predictions()

    @property
    def detector(self) -> BitDetector | StabilityDetector:
        """The fitted classifier."""
        return self._detector.classifier

    @property
    def false_positive_rate(self) -> float | None:
        """The rate that its threshold was set for, or ``None`` for the SVM's own threshold."""
        return self._saved["false_positive_rate"]

    def score(self, images: Any, cache: str | Path | None = None) -> pd.DataFrame:
        """A row for each image: its ``score``, whether it is ``flagged``, and the ``prediction``.

        ``images`` is a file, a folder, a PIL image, an array or a tensor of grey levels or of
        floats in [0, 1], a batch, or a list of any of these. A score above zero is flagged.
        """
        given = LooseImages(images, self.framing, Store.at(cache))
        with self._subject.in_use():
            scores, predictions = zip(*map(self._score_batch, self._batches(given)), strict=True)
        table = pd.DataFrame({"image": given.names, "score": np.concatenate(scores)})
        return table.assign(flagged=table["score"] > 0, prediction=np.concatenate(predictions))

    def _distinct_scores(self, images: LooseImages) -> np.ndarray:
        """A score for each different image: copies would pass for more evidence than they are."""
        scores: dict[str, float] = {}
        with self._subject.in_use():
            for levels in self._batches(images):
                digests = [digest_bytes(image) for image in levels.contiguous().numpy()]
                scores.update(zip(digests, self._score_batch(levels)[0], strict=True))
        return np.array(list(scores.values()))

    def _batches(self, images: LooseImages) -> Iterator[Tensor]:
        batches = spans(len(images.names), self._subject.batch_size)
        return prefetched(images.load, batches)

    def _score_batch(self, levels: Tensor) -> tuple[np.ndarray, np.ndarray]:
        classifier = self._detector.classifier
        if isinstance(classifier, BitDetector):
            reading = self._subject.read(levels, self._taps, logits=True)
            (bits,) = reading.bits.values()
            outputs = torch.as_tensor(reading.logits)
            return classifier.decision_function(bits), outputs.argmax(dim=1).cpu().numpy()
        wanted: list[Quantity] = [VERDICT]
        wanted += [Stability(taps, copies=classifier.copies) for taps in ((), self._taps)]
        found = read_quantities(self._subject, levels, levels, wanted)
        samples = Samples({name: array for each in found.values() for name, array in each.items()})
        return self._detector(samples), samples["prediction"]

    def recalibrated(
        self, images: Any, false_positive_rate: float | None = None
    ) -> "SavedDetector":
        """A copy that flags this share of clean images like these, by default the same share.

        The images should be clean, from where it will be used, and not those it was fitted on.
        """
        asked = self.false_positive_rate if false_positive_rate is None else false_positive_rate
        given = {} if asked is None else {"false_positive_rate": asked}
        rate, clean = (
            DetectorSettings.parse(given).false_positive_rate,
            LooseImages(images, self.framing, Store.at()),
        )
        require_images(len(clean.names), rate)
        other = copy.copy(self)
        other._detector = self._detector.raised(threshold_for(self._distinct_scores(clean), rate))
        other._saved = {**self._saved, "false_positive_rate": rate}
        return other

    def record(self) -> Record:
        """All that it needs to be loaded again."""
        arrays = grouped("detector", self._detector.to_arrays())
        return Record(self.name, arrays=arrays, tables={"detector": [self._saved]})
