"""The model under study. Nothing else in bitexp calls a user's model."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bitexp.data.scaling import Scaling, unit_range
from bitexp.devices import gpus_of, is_out_of_memory
from bitexp.errors import InputError, NotApplicableError, ShapeError
from bitexp.models import identity, outputs, wrappers
from bitexp.models.allocator import ROOM_FOR_FEATURE_MAPS
from bitexp.models.arrangements import arrangements, to_channels_first
from bitexp.models.batches import Batches, fitting_batch
from bitexp.models.calls import StopForward
from bitexp.models.folding import folded
from bitexp.models.head import Head, find_head
from bitexp.models.host import plain_arithmetic
from bitexp.models.layer_names import choose_site, choose_taps, deepest
from bitexp.models.layers import Site, Tap, find_latent, find_taps
from bitexp.models.onednn import PackedLayers, has_kernels_for, has_token_layers
from bitexp.models.probing import Probe, probe, takes_one_image
from bitexp.models.readings import Reader, Reading
from bitexp.store import digest

Loss = Callable[[Tensor, Tensor], Tensor]


class Subject:
    """A model that takes pixels, and gives logits, gradients, bits and units.

    It alone knows the model's wrappers, scaling, device, batch size, mode, layers and identity.
    It copies what goes in, checks what comes out, and restores what it touched. The constructor
    runs the model on an ``example`` of a few images, and refuses one that cannot be analysed.

    With ``fold``, a faster copy of a convolutional network does the work. Making it costs a few
    forward passes, which a handful of images cannot repay.
    """

    def __init__(
        self, model: Any, example: Tensor, scaling: Scaling | None = None, *, fold: bool = True
    ) -> None:
        self._network, self.scaling = wrappers.unwrapped(model), scaling or Scaling()
        if any(tensor.is_inference() for tensor in self._network.parameters()):
            self._network = wrappers.copy_of(self._network)
        self.device, self._dtype = wrappers.placement(self._network)
        self._fixed_batch = wrappers.fixed_batch_size(self._network)
        self._has_feature_maps = example.ndim == 4 and example[0].numel() >= 3 * 64 * 64
        self._use, self._is_worth_copying = threading.local(), fold and self._has_feature_maps
        self._example = example[:3].clone()
        with self.in_use():
            self._probe = self._probed()
            self._fast = folded(self._network, self._probe) if fold else self._network
            self._takes_one = self._is_worth_copying and takes_one_image(self._fast, self._probe)
        self._images_at_once: int | None = None
        self._settle()

    def _settle(self) -> None:
        """Makes what depends on the device and the precision."""
        size = self._fixed_batch or self._images_at_once or fitting_batch(self._probe, self.device)
        self.batches, self._packed = Batches(size, self.device), None
        self._guide: Subject | None = None
        convolutions = self._has_feature_maps and self._fast is not self._network
        has_kernels = self.device.type == "cpu" and has_kernels_for(self._dtype)
        if has_kernels and (convolutions or has_token_layers(self._probe.calls)):
            self._packed = PackedLayers(self._fast, with_convolutions=convolutions)

    def _probed(self) -> Probe:
        """Tries the images as they are, and then the other arrangements of their axes."""
        example, errors = self._example, []
        for arrangement in arrangements(self._network, example):
            self._arrange = arrangement
            try:
                return probe(self._network, self._inputs(example))
            except ShapeError as error:
                errors.append(error)
        hint = "; for flattened images, set input_shape" if example.ndim == 2 else ""
        if "Guard failed" in str(errors[0]):
            hint += "; a pt2 model needs a contiguous input_example of two or more rows"
        raise ShapeError(f"{errors[0]}{hint}") from errors[0].__cause__

    @property
    def moves_channels(self) -> bool:
        """Whether the images have their channels last, and the model takes them first."""
        return self._arrange is to_channels_first

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Sets the model's mode and the host's arithmetic, and restores them afterwards.

        Every method does this for itself. A loop that holds it open saves doing so each time.
        """
        if getattr(self._use, "is_open", False):
            yield
            return
        with ExitStack() as contexts:
            contexts.enter_context(plain_arithmetic(self.device))
            contexts.enter_context(wrappers.evaluation_mode(self._network))
            contexts.enter_context(torch.random.fork_rng(gpus_of(self.device)))
            if self._has_feature_maps:
                contexts.enter_context(ROOM_FOR_FEATURE_MAPS)
            self._use.is_open = True
            contexts.callback(setattr, self._use, "is_open", False)
            yield

    def placed(self, device: str, precision: str = "float32") -> "Subject":
        """The same model on a device, and in bfloat16 if asked. The original stays where it is."""
        dtype = torch.bfloat16 if precision == "bfloat16" else self._dtype
        if (torch.empty(0, device=device).device, dtype) == (self.device, self._dtype):
            return self
        moved = copy.copy(self)
        with self.in_use():
            moved._fast = wrappers.moved_copy(self._fast, device, dtype)
            is_folded = self._fast is not self._network
            moved._network = (
                wrappers.moved_copy(self._network, device, dtype) if is_folded else moved._fast
            )
        moved.device, moved._dtype = wrappers.placement(moved._fast)
        moved._use = threading.local()
        moved._settle()
        return moved

    def limited_to(self, images_at_once: int | None) -> "Subject":
        """The same model with a batch size of the user's choice, if there is one."""
        if images_at_once is None:
            return self
        limited = copy.copy(self)
        limited._images_at_once = images_at_once
        limited._settle()
        return limited

    def guide(self) -> "Subject":
        """The model in bfloat16 if that is about twice as fast here, and else the model itself.

        Its gradients can lead an attack. Its predictions are not to be trusted.
        """
        if self._guide is None:
            self._guide = self
            is_plain = (self.device.type, self._dtype) == ("cpu", torch.float32)
            if is_plain and self._is_worth_copying and has_kernels_for(torch.bfloat16):
                # Some models cannot be copied, or have operations that only float32 serves.
                with suppress(Exception):
                    rough = self.placed("cpu", "bfloat16")
                    rough.require_gradients()
                    self._guide = rough
        return self._guide

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape of one image as it is given."""
        return tuple(self._example.shape[1:])

    def for_export(self) -> tuple[nn.Module, np.ndarray]:
        """The network as it came, without its wrappers, and an example of its inputs."""
        return self._network, self._probe.inputs.cpu().numpy()

    @property
    def batch_size(self) -> int:
        """How many images to pass at once."""
        return self.batches.size

    @cached_property
    def weights_digest(self) -> str:
        """Tells two sets of weights apart."""
        return identity.weights_digest(self._network)

    @cached_property
    def digest(self) -> str:
        """Tells apart models that differ in their weights, their behaviour or their scaling."""
        behaviour = identity.behaviour_digest(self._network, self._probe.calls)
        return digest(self.weights_digest, behaviour, self.scaling.mean, self.scaling.std)

    @cached_property
    def taps(self) -> list[Tap]:
        """Every gate that bits can be read from."""
        return find_taps(self._probe)

    def choose_taps(self, wanted: Iterable[object]) -> list[Tap]:
        """Taps by position, range, name, enclosing module, ``last`` or ``all``."""
        return choose_taps(self.taps, wanted)

    def deepest(self, taps: list[Tap]) -> Tap:
        """The last of some taps on the way to the output."""
        return deepest(taps, self._probe)

    def choose_site(self, name: str) -> Site:
        """The output of a named module or gate."""
        return choose_site(name, self.taps, self._probe)

    @cached_property
    def latent(self) -> Site | None:
        """Where the embedding is read, if there is one."""
        return find_latent(self._probe, has_head=not self.is_backbone)

    @cached_property
    def is_backbone(self) -> bool:
        """Whether the model gives an embedding where a classifier gives logits."""
        return outputs.is_embedding(self._network, self._probe)

    @cached_property
    def classes(self) -> int:
        """The number of logits. A model that gives none is refused."""
        if self.is_backbone:
            raise NotApplicableError("the model is a backbone with no head, so it gives no logits")
        return outputs.count_logits(self._probe)

    @cached_property
    def head(self) -> Head:
        """The final fully connected stack."""
        self.require_logits()
        head = find_head(self._probe)
        with self.in_use():
            reading = self.read(self._example[:2], [head.start], logits=True)
            head.check(reading.units[head.start], reading.logits)  # type: ignore[arg-type]
        return head

    def for_predictions(self) -> "Subject":
        """The same model with its outputs taken as they are, probabilities too."""
        unchecked, result = copy.copy(self), self._probe.result
        if result is not None:
            vars(unchecked)["classes"] = max(result[0].numel(), 2)
        return unchecked

    def require_logits(self) -> None:
        """Refuses a model that gives no logits."""
        _ = self.classes

    def require_gradients(self) -> None:
        """Refuses a model that cannot be attacked."""
        self.gradient(unit_range(self._example[:2]), None, lambda logits, _: logits[:, 0])

    def _inputs(self, pixels: Tensor, *, scratch: bool = False) -> Tensor:
        """What the network takes, in memory that it may overwrite."""
        if pixels.is_floating_point():
            values = pixels.to(self.device, torch.promote_types(self._dtype, torch.float32))
        else:
            values = pixels.to(self.device)
        values = self._arrange(self.scaling.to_inputs(values))
        # Channels-last input would break a network that calls .view(); a folded one converts it.
        inputs = values.to(self._dtype).contiguous()
        is_callers = inputs.data_ptr() == pixels.data_ptr() and not scratch
        return inputs.clone() if is_callers else inputs

    def _padded(self, inputs: Tensor, *, is_tapped: bool = False) -> Tensor:
        """One image goes twice if it has to: a ``.squeeze()`` would take a layer's batch axis."""
        least = 1 if self._takes_one and not is_tapped else 2
        missing = (self._fixed_batch or least) - len(inputs)
        return torch.cat([inputs, inputs[[0] * missing]]) if missing > 0 else inputs

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self.in_use(), self._packed.in_use() if self._packed else nullcontext():
            yield

    def _as_logits(self, returned: Any, inputs: Tensor, images: int) -> Tensor:
        self.require_logits()
        result: Any = wrappers.main_output(returned)[0]
        logits = result.reshape(len(inputs), -1)[:images]
        if not logits.detach().sum(dtype=torch.float32).isfinite():
            raise InputError("the model's outputs hold NaN or infinity")
        # One logit is the second class's lead over the first.
        return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits

    def logits(self, pixels: Tensor, *, scratch: bool = False) -> Tensor:
        """``[image, class]``. With ``scratch``, the pixels may be overwritten."""
        # A batch that runs out of memory is tried again, so it has to stay as it was.
        scratch &= self._probe.inputs.ndim == 2 and self.device.type == "cpu"

        def of(rows: slice) -> Tensor:
            inputs = self._padded(self._inputs(pixels[rows], scratch=scratch))
            return self._as_logits(self._fast(inputs), inputs, rows.stop - rows.start)

        with self._running(), torch.no_grad():
            return self.batches.run(of, len(pixels), torch.cat)

    def gradient(self, pixels: Tensor, labels: Tensor | None, loss: Loss) -> tuple[Tensor, Tensor]:
        """Each image's gradient of its own loss, and the logits. No parameter gets a gradient.

        ``loss`` takes the logits and the rows of ``labels``, which by default are the predictions.
        """
        return self.batches.run(
            lambda rows: self._gradient(
                pixels[rows], None if labels is None else labels[rows], loss
            ),
            len(pixels),
            lambda parts: (torch.cat([p[0] for p in parts]), torch.cat([p[1] for p in parts])),
        )

    def _gradient(self, pixels: Tensor, labels: Tensor | None, loss: Loss) -> tuple[Tensor, Tensor]:
        with self._running(), torch.inference_mode(False), torch.enable_grad():
            leaf = (pixels.clone() if pixels.is_inference() else pixels.detach()).requires_grad_()
            inputs = self._padded(self._inputs(leaf))
            logits = self._as_logits(self._fast(inputs), inputs, len(pixels))
            targets = logits.argmax(dim=1) if labels is None else labels.to(self.device, copy=True)
            gradient = None
            if logits.requires_grad:
                total = loss(logits.to(torch.promote_types(logits.dtype, torch.float32)), targets)
                (gradient,) = _backward(total.sum(), leaf)
        if gradient is None:
            raise NotApplicableError(
                "the model's outputs have no gradient by the image; is part of its forward under "
                "no_grad, or detached?"
            )
        if gradient.sum().isnan():
            raise InputError(
                "the model's gradient by the image holds NaN, as a square root's does at zero, so "
                "an attack would leave those pixels alone"
            )
        return gradient, logits.detach()

    def read(
        self, pixels: Tensor, wanted: Sequence[Tap | Site], *, logits: bool = False
    ) -> Reading:
        """The bits of taps and the units of sites, from one pass that stops once it has them."""
        network = self._network_for(wanted)
        with torch.no_grad():
            return self.batches.run(
                lambda rows: self._pass(network, pixels[rows], wanted, {}, logits=logits),
                len(pixels),
                Reading.concatenate,
            )

    def watch(
        self,
        pixels: Tensor,
        taps: Sequence[Tap],
        see: Callable[[Tap, Tensor], None],
        *,
        also: Sequence[Tap | Site] = (),
    ) -> Reading:
        """Shows ``see`` each tap's gate input as a pass runs, and reads the logits and ``also``.

        The values have the shape ``[image, *tap.layout.shape]``. The model may overwrite them once
        ``see`` returns. They and the logits have gradients if the pixels require one.
        """
        # What ``see`` is shown must not depend on what else is read.
        is_apart = self._network_for(also) is not self._fast
        with torch.set_grad_enabled(pixels.requires_grad):
            shown = dict.fromkeys(taps, see)
            reading = self._pass(self._fast, pixels, () if is_apart else also, shown, logits=True)
        return replace(self.read(pixels, also), logits=reading.logits) if is_apart else reading

    def _network_for(self, wanted: Sequence[Tap | Site]) -> nn.Module:
        """Folding changes or removes what convolutions and batch norms give."""
        results = [each for each in wanted if isinstance(each, Site) and not each.is_input]
        is_folded_away = any(site.address[0] in ("conv2d", "batch_norm") for site in results)
        return self._network if is_folded_away else self._fast

    def _pass(
        self,
        network: nn.Module,
        pixels: Tensor,
        wanted: Sequence[Tap | Site],
        shown: Mapping[Tap, Callable[[Tap, Tensor], None]],
        *,
        logits: bool,
    ) -> Reading:
        with self._running():
            inputs, result = self._padded(self._inputs(pixels), is_tapped=True), None
            reader = Reader(wanted, len(pixels), len(inputs), stop=not logits, shown=shown)
            with suppress(StopForward), reader:
                result = network(inputs)
            reading = reader.finish()
            if logits:
                reading.logits = self._as_logits(result, inputs, len(pixels))
        return reading


def _backward(loss: Tensor, pixels: Tensor) -> tuple[Tensor | None, ...]:
    try:
        return torch.autograd.grad(loss, pixels, allow_unused=True)
    except (RuntimeError, NotImplementedError) as error:
        if is_out_of_memory(error):
            raise
        reason = " ".join(str(error).split())[:200]
        raise NotApplicableError(f"the model has no gradient by the image: {reason}") from error
