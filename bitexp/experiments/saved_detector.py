"""A logged detector with the model that it reads, ready to score new image files."""

import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from bitexp.bits.detector import BitDetector
from bitexp.borrow import choose_device
from bitexp.data.framing import Framing
from bitexp.data.layout import files_under
from bitexp.data.pictures import check_pictures, is_image, load_batch
from bitexp.errors import InputError, printable, redact
from bitexp.experiments.features import Reader
from bitexp.models.classifier import ModelSpec
from bitexp.models.extraction import extract
from bitexp.models.taps import Tap, choose_taps
from bitexp.records import Record
from bitexp.store import Store
from bitexp.threads import prefetched, spans


def describe_detector(
    reader: Reader, preprocessing: dict[str, Any], weights_digest: str, tap: Tap
) -> dict[str, Any]:
    """What ``SavedDetector`` needs besides the fitted arrays."""
    return {
        "model": redact(reader.spec.name),
        "weights": reader.spec.weights,
        "weights_digest": weights_digest,
        "precision": reader.precision,
        "layer": tap.name,
        **preprocessing,
        **reader.framing.parts(),
    }


class SavedDetector:
    """``detector`` is the fitted ``BitDetector``, and ``name`` its trial's."""

    def __init__(
        self, trial: Record, weights: str | Path | None = None, device: str = "auto"
    ) -> None:
        if not trial.group("detector"):
            reason = " ".join(trial.notes) or "Give the id of a run of `bitexp detect`."
            raise InputError(f"the run {trial.run_id} holds no detector. {reason}")
        (saved,) = trial.tables["detector"]
        self.name, self.detector = trial.name, BitDetector.from_arrays(trial.group("detector"))
        self.framing = Framing.from_parts(saved)
        file = str(Path(weights).expanduser()) if weights else saved["weights"]
        preprocessing = tuple(saved["mean"]), tuple(saved["std"]), saved["size"]
        classifier = ModelSpec(saved["model"], file, *preprocessing, uuid.uuid4().hex).load()
        if classifier.weights_digest != saved["weights_digest"]:
            raise InputError(
                f"{file or saved['model']} does not hold the weights that the detector was "
                "fitted on; pass the right file with --weights"
            )
        self.taps = choose_taps(classifier.taps, [f".{saved['layer']}"])
        self.model = classifier.runnable(choose_device(device), saved["precision"])

    def score(
        self, images: str | Path | Iterable[str | Path], cache: str | Path | None = None
    ) -> pd.DataFrame:
        """A row for each file, or each image in a folder. A score above zero is flagged."""
        paths: list[Path] = []
        for path in map(Path, [images] if isinstance(images, str | Path) else images):
            paths += filter(is_image, files_under(path)) if path.is_dir() else [path]
        if not paths:
            raise InputError("there are no images to score")
        pictures, scores = check_pictures(paths, Store.at(cache)), []
        for batch in prefetched(
            lambda s: load_batch(pictures[s], self.framing), spans(len(paths), 32)
        ):
            (bits,) = extract(self.model, batch, self.taps).bits
            scores += self.detector.decision_function(bits).tolist()
        names = [printable(str(path)) for path in paths]
        return pd.DataFrame({"image": names, "score": scores, "flagged": [s > 0 for s in scores]})
