"""The seeded 80/20 split that every experiment uses."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from bitexp.store import digest

_POOL_BELOW = 5


def hold_out(
    labels: Sequence[Hashable], identities: Sequence[str | int], *seed: object
) -> np.ndarray:
    """Whether each item is in the held-out fifth of its class.

    Classes under five items are pooled. Items with the same identity stay together, and the order
    in which items come makes no difference.
    """
    label_of = dict(zip(identities, labels, strict=True))
    sizes = Counter(label_of.values())
    strata = defaultdict(list)
    for identity, label in label_of.items():
        strata[label if sizes[label] >= _POOL_BELOW else None].append(identity)
    held = set()
    for members in strata.values():
        members.sort(key=lambda identity: digest(seed, identity))
        held.update(members[: round(len(members) / 5)])
    return np.array([identity in held for identity in identities], bool)
