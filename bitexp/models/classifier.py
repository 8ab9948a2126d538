"""A named model made ready for pixels in [0, 1], in whichever process needs it."""

import copy
import threading
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bitexp.data.framing import Framing
from bitexp.errors import InputError, redact
from bitexp.models.calls import trace
from bitexp.models.folding import optimised
from bitexp.models.normalised import Normalised
from bitexp.models.taps import Latent, Tap, find_latent, find_taps
from bitexp.models.zoo import fetch
from bitexp.settings.images import ModelSettings
from bitexp.store import digest, digest_bytes

# Tracing hooks the model, and a Dask worker runs several jobs at once.
_LOADING = threading.RLock()


@dataclass(frozen=True)
class ModelSpec:
    """``reading`` is new for each sweep, so that a changed file is read anew."""

    name: str
    weights: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    size: int | None = None
    reading: str = ""

    @classmethod
    def each(cls, settings: ModelSettings, reading: str = "") -> dict[str, "ModelSpec"]:
        """Weights as typed -> spec. The model's own weights are the empty string."""
        folder = Path(settings.model).expanduser()
        name = str(folder.absolute()) if (folder / "MLmodel").is_file() else settings.model
        rest = settings.mean, settings.std, settings.size, reading
        return {
            file: cls(name, str(Path(file).expanduser().absolute()) if file else None, *rest)
            for file in settings.weights or [""]
        }

    def load(self) -> "Classifier":
        with _LOADING:
            return _load(self)


@dataclass(frozen=True)
class Classifier:
    """``frame`` is the side, resize, interpolation and channels; ``digest`` covers all of it."""

    model: Normalised
    taps: list[Tap]
    latent: Latent | None
    frame: Framing
    preprocessing: dict[str, Any]
    weights_digest: str
    digest: str
    _copies: dict[tuple[str, str], nn.Module] = field(default_factory=dict)

    def runnable(self, device: str, precision: str = "float32") -> nn.Module:
        """The folded model on a device."""
        with _LOADING:
            if (device, precision) not in self._copies:
                model = optimised(self.model, _example(self.frame))
                if (device, precision) != ("cpu", "float32"):
                    model = (copy.deepcopy(model) if model is self.model else model).to(device)
                    model.get_submodule("network").to(getattr(torch, precision))
                self._copies[device, precision] = model
            return self._copies[device, precision]


def _example(frame: Framing) -> Tensor:
    return torch.rand(
        2, frame.channels, frame.height, frame.width, generator=torch.Generator().manual_seed(0)
    )


@lru_cache(maxsize=2)
def _load(spec: ModelSpec) -> Classifier:
    published = fetch(spec.name, spec.weights)
    known: dict[str, Any] = {}
    if published.framing:
        known = {"mean": published.mean, "std": published.std, "size": published.framing.height}
    known |= {name: getattr(spec, name) for name in ("mean", "std", "size") if getattr(spec, name)}
    if missing := [f"--{name}" for name in ("mean", "std", "size") if name not in known]:
        raise InputError(
            f"the preprocessing of {redact(spec.name)} is unknown; give {', '.join(missing)} "
            "(a model that takes [0, 1] RGB pixels has --mean 0,0,0 --std 1,1,1)"
        )
    mean, std, size = tuple(known["mean"]), tuple(known["std"]), known["size"]
    if len(mean) != len(std) or len(mean) not in (1, 3):
        raise InputError("mean and std need one value each for a grey model, or three each for RGB")
    frame = published.framing or Framing.plain(size, size, len(mean))
    frame = frame.adjusted((size, size) if spec.size else None, None, len(mean))
    network = published.network.requires_grad_(False)
    traced = trace(network, _example(frame))
    state = sorted(network.state_dict().items())
    weights = digest_bytes(
        *(t.cpu().flatten().contiguous().view(torch.uint8).numpy() for _, t in state)
    )
    return Classifier(
        Normalised(network, torch.tensor(mean).view(-1, 1, 1), torch.tensor(std).view(-1, 1, 1)),
        find_taps(traced),
        find_latent(traced),
        frame,
        {"mean": mean, "std": std, "size": size},
        weights,
        digest(published.code, weights, mean, std, frame.parts()),
    )
