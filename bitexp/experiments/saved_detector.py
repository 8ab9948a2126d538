"""A logged detector with the model that it reads, ready to score new image files."""

import uuid
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import pandas as pd
from torch import nn

from bitexp.bits.detector import BitDetector
from bitexp.data.framing import Framing
from bitexp.data.layout import files_under
from bitexp.data.pictures import check_pictures, is_image
from bitexp.errors import InputError, printable
from bitexp.models.spec import ModelSpec, Preprocessing, forget_models
from bitexp.pipeline.image_stores import MemoryImageStore
from bitexp.pipeline.steps import Pipeline
from bitexp.records import Record
from bitexp.store import Store
from bitexp.threads import spans

_IMAGES_AT_ONCE = 256


class SavedDetector:
    """``detector`` is the fitted ``BitDetector``, and ``name`` its trial's."""

    def __init__(
        self,
        trial: Record,
        weights: str | Path | None = None,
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
            raise InputError("the detector was not fitted on pictures, so it cannot score files")
        self.name, self.detector = trial.name, BitDetector.from_arrays(trial.group("detector"))
        self.framing, self._precision = Framing.from_parts(saved["framing"]), saved["precision"]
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
        (self._tap,) = loaded.subject.choose_taps([f".{saved['layer']}"])
        self._subject = loaded.placed(device, self._precision)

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
        for span in spans(len(pictures), _IMAGES_AT_ONCE):
            pipeline = Pipeline(lambda _: self._subject, MemoryImageStore(), self.framing)
            pipeline.fill(pictures[span], wanted=[self._tap])
            bits = pipeline.bits(pictures[span], self._tap)
            scores += self.detector.decision_function(bits).tolist()
        names = [printable(str(path)) for path in paths]
        return pd.DataFrame({"image": names, "score": scores, "flagged": [s > 0 for s in scores]})
