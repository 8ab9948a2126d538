"""Image classifiers and backbones of the transformers library, by name or folder."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import torch

from bitexp.errors import InputError, listing
from bitexp.models.image_processors import follow
from bitexp.models.published import Published, digest_code
from bitexp.models.weights import Weights
from bitexp.store import digest

_HEAD_TENSOR = re.compile(r"classifier\.")


def from_transformers(name: str, revision: str | None, weights: Weights | None) -> Published:
    """The model with its own preprocessing. It has a head only if its weights hold one."""
    if find_spec("transformers") is None:
        raise InputError(f"{name} needs transformers: pip install 'bitexp[huggingface]'")
    import transformers

    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(name, **options)
    if weights:
        has_head = any(_HEAD_TENSOR.search(tensor) for tensor in weights.tensors)
    else:
        has_head = any("ForImageClassification" in kind for kind in config.architectures or ())
    auto: Any = transformers.AutoModelForImageClassification if has_head else transformers.AutoModel
    # Without weights the network costs nothing, so a wrong kind is refused before its download.
    with torch.device("cpu" if weights else "meta"):
        network = auto.from_config(config, dtype=torch.float32, trust_remote_code=False)
    if network.main_input_name != "pixel_values":
        raise InputError(f"{name} is a {type(network).__name__}, which does not take images alone")
    preprocessing = _preprocessing(name, config, **options)
    if weights:
        _load_file(network, weights)
    else:
        network = _with_published_weights(auto, name, **options)
    return _published(network.eval(), preprocessing)


def describe_transformers(network: Any) -> Published:
    """A live model, with its processor's preprocessing if that is on disk and can be followed."""
    preprocessing = (None, None, None)
    if network.name_or_path:
        with suppress(OSError, ValueError):
            preprocessing = _preprocessing(
                network.name_or_path, network.config, local_files_only=True, trust_remote_code=False
            )
    return _published(network, preprocessing)


def _published(network: Any, preprocessing: tuple[Any, Any, Any]) -> Published:
    config = network.config
    settings = {
        key: value
        for key, value in config.to_dict().items()
        if key not in ("_name_or_path", "id2label", "label2id")
    }
    code = digest(repr(sorted(settings.items())), digest_code(network))
    return Published(network, *preprocessing, _class_names(network), code)


def _class_names(network: Any) -> list[str] | None:
    """The configuration's names, unless they are placeholders or the head does not match them."""
    labels = network.config.id2label or {}
    names = [labels.get(index, f"LABEL_{index}") for index in range(len(labels))]
    if all(re.fullmatch(r"LABEL_\d+", name) for name in names):
        return None
    return names if _classes(network) == len(names) else None


def _classes(network: Any) -> int | None:
    head = [value for name, value in network.named_parameters() if _HEAD_TENSOR.search(name)]
    return len(head[-1]) if head else None


def _preprocessing(name: str, config: Any, **options: Any) -> tuple[Any, Any, Any]:
    """Framing, mean and std, or None for each if no processor was saved with the model."""
    from transformers import AutoImageProcessor
    from transformers.utils import has_file

    try:
        processor = AutoImageProcessor.from_pretrained(name, backend="pil", **options)
    except OSError:
        if has_file(
            name,
            "preprocessor_config.json",
            revision=options.get("revision"),
            local_files_only=options.get("local_files_only", False),
        ):
            raise
        return None, None, None
    return follow(processor, getattr(config, "num_channels", 3))


def _with_published_weights(auto: Any, name: str, **options: Any) -> Any:
    with _without_progress_bars():
        network, loading = auto.from_pretrained(
            name, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **options
        )
    missing = sorted(loading["missing_keys"])
    if missing and all(tensor.startswith("pooler.") for tensor in missing):
        network.pooler = None
    elif missing:
        raise InputError(f"{name} has no weights for {listing(missing)}, which would be random")
    if unused := sorted(filter(_HEAD_TENSOR.search, loading["unexpected_keys"])):
        raise InputError(f"{name} holds a head that its config.json lacks: {listing(unused)}")
    # The tensors are views of the file. They would change with it, and its alignment would decide
    # how sums round.
    for tensor in (*network.parameters(), *network.buffers()):
        tensor.data = tensor.data.clone()
    return network


def _load_file(network: Any, weights: Weights) -> None:
    from transformers.core_model_loading import revert_weight_conversion

    # Many backbones are built with a pooler that was never trained or saved.
    pooler = getattr(network, "pooler", None)
    if pooler and list(pooler.parameters()) and not any("pooler." in n for n in weights.tensors):
        network.pooler = None
    # save_pretrained writes other names than state_dict gives.
    state = network.state_dict()
    own_names = {tensor.data_ptr(): name for name, tensor in state.items()}
    aliases = {
        saved_name: own_names[tensor.data_ptr()]
        for saved_name, tensor in revert_weight_conversion(network, state).items()
        if tensor.data_ptr() in own_names
    }
    if weights.load_into(network, aliases=aliases) and (classes := _classes(network)):
        network.num_labels = classes
        network.config.id2label = {index: f"LABEL_{index}" for index in range(classes)}
        network.config.label2id = None


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    from transformers.utils.logging import set_tqdm_hook

    previous = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous)
