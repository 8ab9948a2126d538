"""A detector as an MLflow model, which ``mlflow.pyfunc`` loads and ``mlflow models serve`` runs."""

import io
import shutil
import tempfile
import warnings
from contextlib import redirect_stderr
from importlib.metadata import requires
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.torch import save_file

from bitexp.errors import InputError, one_line
from bitexp.experiments.detect import Detect
from bitexp.experiments.saved_detector import SavedDetector
from bitexp.experiments.studied_models import StudiedModel
from bitexp.models import zoo
from bitexp.records import DetectorRow, Record
from bitexp.tracking.artifacts import read_record, write_record

MODEL_FOLDER = "detector"
_CONTENTS = "contents"
# A path in a detector's description that starts so is inside the model's own folder.
_INSIDE = "./"


class ServedDetector:
    """What ``mlflow.pyfunc.load_model`` wraps."""

    def __init__(self, detector: SavedDetector) -> None:
        self._detector = detector

    def predict(self, images: np.ndarray, params: Any = None) -> pd.DataFrame:
        """``score``, ``flagged`` and ``prediction`` for ``[image, row, column, RGB]`` levels."""
        from mlflow.exceptions import MlflowException

        try:
            # Channels go first, so that no tiny picture is taken for another shape.
            return self._detector.score(images.transpose(0, 3, 1, 2)).drop(columns="image")
        except InputError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None

    def get_raw_model(self) -> SavedDetector:
        """The detector itself, which also takes files, pictures and tensors."""
        return self._detector


def _load_pyfunc(path: str) -> ServedDetector:
    """MLflow calls this, by this name, with the model's data folder."""
    return ServedDetector(SavedDetector(read_contents(Path(path))))


def read_contents(folder: Path) -> Record:
    """The detector's record from a model's data folder, with paths that lead into it."""
    record, _ = read_record(folder.joinpath)
    row: Any = record.tables["detector"][0]
    for name in ("model", "weights"):
        if (row[name] or "").startswith(_INSIDE):
            row[name] = str(folder / row[name])
    return record


def contents_of(model_folder: Path) -> Path:
    """The data folder of a detector's MLflow model."""
    return model_folder / "data" / _CONTENTS


def write_trial_model(experiment: Detect, trial: Record, folder: Path) -> None:
    """Adds a trial's detector to a run's files. One for deployment takes its classifier along."""
    if "detector" in trial.tables:
        is_deployed = experiment.settings.one_detector
        model = experiment.inputs.checkpoints.model(trial.params)
        write_model(trial, folder, bundled=model if is_deployed else None)


def write_model(trial: Record, folder: Path, *, bundled: StudiedModel | None = None) -> None:
    """Writes the model's folder, unless nothing could find its classifier or frame its images."""
    import mlflow.pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema, TensorSpec

    row = trial.tables["detector"][0].copy()
    if row["framing"] is None or not (row["model"] or bundled):
        return
    outputs = {"score": "double", "flagged": "boolean", "prediction": "long"}
    signature = ModelSignature(
        Schema([TensorSpec(np.dtype(np.uint8), (-1, -1, -1, 3))]),
        Schema([ColSpec(kind, name) for name, kind in outputs.items()]),
    )
    # MLflow warns that there is no input example, which would be a photograph of the user's.
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        (contents := Path(scratch, _CONTENTS)).mkdir()
        if bundled and (reason := _bundle(bundled, row, contents)):
            note = f"The classifier cannot be exported, so no model stands alone: {reason}"
            trial.notes = list(dict.fromkeys([*trial.notes, note]))
            if not row["model"]:
                return
        arrays = {name: a for name, a in trial.arrays.items() if name.startswith("detector/")}
        write_record(Record(trial.name, arrays=arrays, tables={"detector": [row]}), contents)
        mlflow.pyfunc.save_model(
            str(folder / MODEL_FOLDER),
            loader_module=__name__,
            data_path=str(contents),
            # No package index has bitexp, so a model that is to stand alone carries its code.
            code_paths=[str(Path(__file__).parent)] if bundled else None,
            pip_requirements=[each for each in requires("bitexp") or () if "extra ==" not in each],
            signature=signature,
        )


def _export(model: StudiedModel, folder: Path) -> None:
    """Saves the classifier as an MLflow model in the pt2 format, which needs none of its code."""
    import mlflow.pytorch

    # An export loads only where its device exists.
    subject = model.subject.placed("cpu")
    network, example = subject.for_export()
    # torch prints the whole graph of a model that it cannot export.
    with subject.in_use(), redirect_stderr(io.StringIO()):
        options: Any = {"serialization_format": "pt2", "pip_requirements": []}
        mlflow.pytorch.save_model(network, str(folder), input_example=example, **options)
    # The sample inputs are a pickle, and the stack traces hold this machine's paths.
    (file,) = folder.rglob("*.pt2")
    program = torch.export.load(file)
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, file)
    for copy in folder.glob("*input_example.json"):
        copy.unlink()


def _bundle(model: StudiedModel, row: DetectorRow, contents: Path) -> str | None:
    """Copies in what is on this machine alone, or returns why it cannot.

    A published model is fetched again by its name.
    """
    name, subject = model.spec.name, model.subject
    if model.spec.module is not None or zoo.is_mlflow_model(name):
        try:
            _export(model, contents / "classifier")
        except Exception as error:
            shutil.rmtree(contents / "classifier", ignore_errors=True)
            return one_line(error)
        row["model"], row["weights"] = f"{_INSIDE}classifier", None
        return None
    if zoo.is_model_folder(name):
        pickles = shutil.ignore_patterns(".*", "*.bin", "*.pt", "*.pth", "*.ckpt")
        shutil.copytree(name, contents / "classifier", ignore=pickles)
        row["model"] = f"{_INSIDE}classifier"
    if model.spec.weights:
        state = subject.for_export()[0].state_dict()
        copies = {key: tensor.cpu().contiguous().clone() for key, tensor in state.items()}
        save_file(copies, contents / "weights.safetensors")
        row["weights"] = f"{_INSIDE}weights.safetensors"
    return None
