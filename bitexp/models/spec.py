"""A model as settings describe it, made ready in whichever process needs it."""

import threading
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import torch
from torch import nn

from bitexp.data.framing import Framing
from bitexp.data.scaling import Scaling
from bitexp.devices import choose_device
from bitexp.errors import InputError, redact
from bitexp.models import zoo
from bitexp.models.published import Published
from bitexp.models.subject import Subject
from bitexp.models.weights import load_weights
from bitexp.models.wrappers import copy_of, unwrapped
from bitexp.store import digest

# Probing hooks the model, and a Dask worker runs several jobs at once.
_LOADING = threading.RLock()


@dataclass(frozen=True)
class Preprocessing:
    """What the user says of a model's inputs. The model's source supplies the rest.

    ``data_shape`` is the shape of the data's images, which serves a model that has no size of its
    own. With ``as_given`` the model takes the data's own values, whatever its source says.
    """

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    size: tuple[int, int] | None = None
    resize: int | None = None
    data_shape: tuple[int, ...] | None = None
    as_given: bool = False


@dataclass(frozen=True)
class ModelSpec:
    """A model's name, or a live ``module`` and a name to show for it.

    ``sweep`` is new for each sweep, so that a changed file or module is read anew. With
    ``is_verified``, the caller checks the weights against a digest. ``folder`` holds the model if
    it has been fetched already, as for workers that cannot reach the driver's store.
    """

    name: str
    weights: str | None = None
    preprocessing: Preprocessing = Preprocessing()
    sweep: str = ""
    module: nn.Module | None = field(default=None, compare=False, repr=False)
    is_verified: bool = False
    folder: str | None = None

    @classmethod
    def of(
        cls, model: str | nn.Module, weights: str | None, preprocessing: Preprocessing, sweep: str
    ) -> "ModelSpec":
        """From settings as typed. Paths become absolute, so that workers can follow them."""
        file = str(Path(weights).expanduser().absolute()) if weights else None
        if not isinstance(model, str):
            module = unwrapped(model)
            return cls(type(module).__name__, file, preprocessing, f"{sweep} {id(module)}", module)
        name = str(Path(model).expanduser().absolute()) if zoo.is_model_folder(model) else model
        return cls(name, file, preprocessing, sweep)

    def load(self) -> "LoadedModel":
        """The model, which the last few calls share."""
        with _LOADING:
            return _load(self)

    def subject(
        self, expected_digest: str, device: str, images_at_once: int | None, precision: str
    ) -> Subject:
        """The model on a device. It must still be the one that keys were made for."""
        loaded = self.load()
        if loaded.digest != expected_digest:
            raise InputError(f"the model {redact(self.weights or self.name)} changed while in use")
        return loaded.placed(device, precision, images_at_once)


@dataclass(frozen=True)
class LoadedModel:
    """``framing`` is ``None`` if it takes the data as it is. ``class_names`` name its outputs."""

    subject: Subject
    framing: Framing | None
    class_names: list[str] | None
    digest: str
    _copies: dict[tuple, Subject] = field(default_factory=dict)

    def placed(
        self, device: str, precision: str = "float32", images_at_once: int | None = None
    ) -> Subject:
        """The model on a device, in a precision, and with a batch size if one is given."""
        with _LOADING:
            if (key := (device, precision, images_at_once)) not in self._copies:
                moved = self.subject.placed(choose_device(device), precision)
                self._copies[key] = moved.limited_to(images_at_once)
            return self._copies[key]


def forget_models() -> None:
    """Lets go of the loaded models, among which may be a user's own."""
    _load.cache_clear()


@lru_cache(maxsize=2)
def _load(spec: ModelSpec) -> LoadedModel:
    published = _published(spec)
    scaling, framing = _resolved(spec, published)
    shape = spec.preprocessing.data_shape or ()
    if framing:
        shape = framing.channels, framing.height, framing.width
    example = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
    subject = Subject(published.network, example, scaling)
    identity = digest(subject.digest, published.code)
    return LoadedModel(subject, framing, published.class_names, identity)


def _published(spec: ModelSpec) -> Published:
    if spec.module is None:
        return zoo.fetch(spec.folder or spec.name, spec.weights, is_verified=spec.is_verified)
    module = spec.module
    if spec.weights:
        module = copy_of(module)
        load_weights(module, spec.weights)
    return zoo.describe(module)


def _resolved(spec: ModelSpec, published: Published) -> tuple[Scaling, Framing | None]:
    """The scaling and framing, from what the user gave and else from the model's source."""
    given, shape = spec.preprocessing, spec.preprocessing.data_shape or ()
    own = Published(published.network, None, None, None, None, "") if given.as_given else published
    mean, std = given.mean or own.mean, given.std or own.std
    if shape:
        mean, std = mean or (0.0,), std or (1.0,)
    found = {"mean": mean, "std": std, "size": given.size or own.framing or shape}
    if not (mean and std and found["size"]):
        missing = ", ".join(f"--{name}" for name, value in found.items() if not value)
        raise InputError(
            f"the preprocessing of {redact(spec.name)} is unknown; give {missing} "
            "(a model that takes [0, 1] RGB pixels has --mean 0,0,0 --std 1,1,1)"
        )
    scaling = Scaling(tuple(mean), tuple(std))
    if own.framing:
        return scaling, own.framing.adjusted(given.size, given.resize)
    is_picture = len(shape) == 3 and shape[0] in (1, 3)
    if not given.size and not is_picture:
        return scaling, None
    height, width = given.size or shape[1:]
    channels = max(scaling.channels, shape[0]) if is_picture else scaling.channels
    return scaling, Framing.plain(height, width, channels).adjusted(resize=given.resize)
