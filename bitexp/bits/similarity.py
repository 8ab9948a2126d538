"""Linear centred kernel alignment (CKA) between layers, from their bits alone.

The Hamming distance between two bit vectors is their squared Euclidean distance, so a
double-centred RDM is a multiple of the centred Gram matrix. CKA is the cosine between two of those.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.spatial.distance import squareform

from bitexp.bits.packed import Bits, as_bits
from bitexp.bits.rdm import double_centre, hamming_rdm
from bitexp.errors import InputError, listing
from bitexp.threads import one_blas_thread

if TYPE_CHECKING:
    import pandas as pd

# What centring leaves of distances that cancel exactly, as a share of their length.
_ROUNDING = 1e-12


def layer_similarity(
    bits_a: Mapping[str, Any], bits_b: Mapping[str, Any], *, unbiased: bool = False
) -> "pd.DataFrame":
    """Linear CKA between every layer of ``bits_a`` (rows) and every layer of ``bits_b`` (columns).

    Both are results of ``extract_bits`` for the same images in the same order. A layer whose bits
    are the same for every image gives NaN.

    With few images and wide layers, CKA is high even between unrelated layers. ``unbiased`` uses
    the unbiased estimator of HSIC instead, which is near zero for those and can be negative. It
    needs four images.
    """
    import pandas as pd

    layers_a, layers_b = _as_layers("bits_a", bits_a), _as_layers("bits_b", bits_b)
    image_counts = dict.fromkeys(len(layer) for layer in [*layers_a, *layers_b])
    if len(image_counts) > 1:
        raise InputError(
            f"the layers hold different numbers of images ({listing(image_counts)}); "
            "extract all of them from the same images"
        )
    grams_a = [centred_gram(layer, unbiased=unbiased) for layer in layers_a]
    grams_b = (centred_gram(layer, unbiased=unbiased) for layer in layers_b)
    similarities = alignment(grams_a, grams_a if bits_b is bits_a else grams_b)
    return pd.DataFrame(similarities, index=list(bits_a), columns=list(bits_b))


def centred_gram(bits: Any, *, unbiased: bool = False) -> np.ndarray:
    """All that CKA needs of one layer: n (n + 1) / 2 numbers for n images, however wide it is.

    It is one triangle of the centred Gram matrix as a vector of length one, weighted so that the
    dot product of two is their CKA. It is NaN throughout where centring leaves nothing.
    """
    bits, fewest = as_bits(bits), 4 if unbiased else 2
    if len(bits) < fewest:
        kind = "unbiased CKA" if unbiased else "CKA"
        raise InputError(f"{kind} needs at least {fewest} images, not {len(bits)}")
    rdm = hamming_rdm(bits)
    with one_blas_thread():
        negligible = _ROUNDING * np.linalg.norm(rdm)
        length = np.linalg.norm(double_centre(rdm, unbiased=unbiased))
    # Each entry off the diagonal stands for its mirror image too.
    gram = np.concatenate([rdm.diagonal(), squareform(rdm, checks=False)])
    gram[len(bits) :] *= np.sqrt(2)
    gram *= -1 / length if length > negligible else np.nan
    return gram


def alignment(grams_a: Iterable[np.ndarray], grams_b: Iterable[np.ndarray]) -> np.ndarray:
    """``[a, b]`` CKA between results of ``centred_gram``. ``grams_b`` is read one at a time."""
    rows, columns = list(grams_a), []
    for gram in grams_b:
        if gram.ndim != 1 or any(row.shape != gram.shape for row in rows):
            raise InputError("alignment takes two lists of centred Grams of the same images")
        with one_blas_thread():
            columns.append([row @ gram for row in rows])
    return np.clip(np.reshape(columns, (len(columns), len(rows))).T, -1, 1)


def _as_layers(argument: str, layers: Any) -> list[Bits]:
    if not isinstance(layers, Mapping):
        raise InputError(
            f"{argument} must map layer names to bits, as extract_bits does, "
            f"but it is a {type(layers).__name__}"
        )
    if not layers:
        raise InputError(f"{argument} holds no layers")
    return [as_bits(layer) for layer in layers.values()]
