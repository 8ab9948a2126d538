"""The models of a sweep: how each reads the data, and the pipeline that keeps its results."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from bitexp.data.folders import ImageFolder
from bitexp.data.held_set import HeldSet
from bitexp.detection.design import DetectionOptions
from bitexp.errors import InputError, redact
from bitexp.experiments.base import Axis
from bitexp.models import zoo
from bitexp.models.layers import Tap
from bitexp.models.mlflow_models import download_to
from bitexp.models.spec import ModelSpec, Preprocessing
from bitexp.models.subject import Subject
from bitexp.pipeline.image_stores import CachedImageStore
from bitexp.pipeline.steps import Pipeline
from bitexp.progress import say
from bitexp.records import DetectorRow
from bitexp.settings.images import DetectSettings, FiedlerSettings, ImageSettings
from bitexp.settings.values import Span, show
from bitexp.store import Store, digest


@dataclass(frozen=True)
class StudiedModel:
    """What a sweep knows of a model without holding it. ``digest`` covers its framing too."""

    spec: ModelSpec
    pipeline: Pipeline
    digest: str
    weights_digest: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def subject(self) -> Subject:
        """The model where it was loaded, for checks that come before any work."""
        return self.spec.load().subject

    def parts(self) -> dict[str, Any]:
        """What decides its bits, for a key."""
        pipeline = self.pipeline
        return {"model": self.digest, "precision": pipeline.precision, "seed": pipeline.seed}

    def describe(self) -> str:
        """Its preprocessing in words."""
        framing = self.pipeline.framing
        return (
            f"Model {redact(self.spec.name)}: {framing.describe() if framing else 'no resizing'}, "
            f"mean {show(self.mean)}, std {show(self.std)}."
        )

    def as_detector_row(self, taps: Sequence[Tap], options: DetectionOptions) -> DetectorRow:
        """What a saved detector needs to read the same bits again."""
        framing = self.pipeline.framing
        return DetectorRow(
            model=redact(self.spec.name) if self.spec.module is None else None,
            weights=self.spec.weights,
            weights_digest=self.weights_digest,
            precision=self.pipeline.precision,
            features=options.features,
            layers=[tap.name for tap in taps],
            false_positive_rate=options.false_positive_rate,
            mean=list(self.mean),
            std=list(self.std),
            framing=framing.parts() if framing else None,
        )


def is_published(model: Any, weights: str | None) -> bool:
    """Whether a model comes whole from a source that says how it was trained."""
    return isinstance(model, str) and not weights and not zoo.is_mlflow_model(model)


def preprocessing_for(
    settings: ImageSettings, images: ImageFolder | HeldSet, model: Any, weights: str | None
) -> Preprocessing:
    """What the settings say of a model's inputs.

    For a data object, ``mean`` and ``std`` describe the data. A published model then keeps its own,
    and any other takes the data's floats as they are. A live module takes grey levels so too.
    """
    given = Preprocessing(settings.mean, settings.std, settings.height_and_width, settings.resize)
    if not isinstance(images, HeldSet):
        return given
    published = is_published(model, weights)
    if published and images.are_floats:
        given = replace(given, mean=None, std=None)
    are_inputs = images.are_floats or not (images.are_pictures or isinstance(model, str))
    as_given = are_inputs and images.shape is not None and not published
    return replace(given, data_shape=images.shape, as_given=as_given)


def study_model(
    model: Any,
    weights: str | None,
    preprocessing: Preprocessing,
    settings: ImageSettings,
    store: Store,
    *,
    as_damagenet: bool = False,
) -> StudiedModel:
    """Loads a model, and refuses one that cannot take the images."""
    spec = ModelSpec.of(model, weights, preprocessing, uuid.uuid4().hex)
    say(f"Loading {redact(spec.name)}", quiet=settings.quiet)
    if settings.scheduler and zoo.is_mlflow_model(spec.name) and not zoo.is_model_folder(spec.name):
        # A worker would look the URI up in a store of its own.
        spec = replace(spec, folder=str(download_to(spec.name, store.downloads)))
    loaded = spec.load()
    framing, subject = loaded.framing, loaded.subject
    if framing and as_damagenet:
        framing = framing.as_damagenet()
    identity = digest(loaded.digest, framing and framing.parts())
    pipeline = Pipeline(
        partial(spec.subject, loaded.digest, settings.device, settings.images_at_once),
        CachedImageStore(store, identity),
        framing,
        settings.seed,
        settings.precision,
    )
    scaling = subject.scaling
    return StudiedModel(spec, pipeline, identity, subject.weights_digest, scaling.mean, scaling.std)


def digests_of(models: Sequence[StudiedModel]) -> dict[str, str]:
    """What a sweep's run says of its models."""
    return {
        "weights": ",".join(model.weights_digest for model in models),
        "model": digest([model.digest for model in models]),
    }


@dataclass(frozen=True)
class Checkpoints:
    """One architecture with each of its weights files, and the layers of it that are swept.

    ``models`` is by the weights as they were typed; the model's own are the empty string.
    """

    models: dict[str, StudiedModel]
    taps: dict[int, Tap]
    axes: dict[str, Axis]

    @classmethod
    def load(
        cls,
        settings: FiedlerSettings | DetectSettings,
        images: ImageFolder | HeldSet,
        store: Store,
        *,
        as_damagenet: bool = False,
        needs_gates: bool = True,
    ) -> "Checkpoints":
        """Loads each in turn. The axes are weights if there are any, layer and k."""
        first = next(iter(settings.weights), None)
        preprocessing = preprocessing_for(settings, images, settings.model, first)
        models = {
            file: study_model(
                settings.model, file, preprocessing, settings, store, as_damagenet=as_damagenet
            )
            for file in settings.weights or [""]
        }
        subject = list(models.values())[-1].subject
        axes = {"weights": Axis("weights", tuple(models))} if settings.weights else {}
        if not (needs_gates or any(tap.default for tap in subject.taps)):
            return cls(models, {}, axes)
        taps = subject.choose_taps(settings.layers)
        _check_k(settings, taps)
        layers: tuple = tuple(tap.position for tap in taps)
        if settings.sampler != "grid" and len(settings.layers) == 1 and len(layers) > 1:
            layers = Span(layers[0], layers[-1])
        axes |= {"layer": Axis("layers", layers), "k": Axis("k", settings.k, log=True)}
        return cls(models, {tap.position: tap for tap in taps}, axes)

    def model(self, point: dict[str, Any]) -> StudiedModel:
        """The model of a trial."""
        return self.models[point.get("weights", "")]

    def notes(self, point: dict[str, Any]) -> list[str]:
        """What a trial should say of its layer."""
        tap = self.taps[point["layer"]]
        return ["The layer has fewer than k bits, so all are used."] * (point["k"] > tap.size)


def _check_k(settings: FiedlerSettings | DetectSettings, taps: list[Tap]) -> None:
    """A layer with fewer bits gives all of them, but a k that was asked for has to fit."""
    tap = min(taps, key=lambda tap: tap.size)
    if "k" in settings.model_fields_set and max(settings.k) > tap.size:
        raise InputError(
            f"k is {max(settings.k)}, but layer {tap.position} ({tap.name}) has "
            f"{tap.size} bits; choose k from 1 to {tap.size}"
        )
