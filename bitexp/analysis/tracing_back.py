"""Leading results back to the images and the units that they came from."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch.nn import functional

from bitexp.bits.layout import Layout
from bitexp.data.framing import Framing
from bitexp.data.held import channels_first
from bitexp.data.imagenet import display_name
from bitexp.data.labelled import AnyPicture, Source, load_pixels
from bitexp.data.scaling import to_levels, unit_range
from bitexp.records import AssignmentRow, Record

MOST_SHOWN = 24
_THUMBNAIL_SIDE = 96


def assignments(
    partition: Record, tested: Sequence[Source], group_names: Sequence[str]
) -> list[AssignmentRow]:
    """A row for each test image of a record from ``partition_records``."""
    columns = (partition.arrays[name].tolist() for name in ("clusters", "groups", "assigned"))
    return [
        {
            "file": source.name,
            "class": display_name(source.label),
            "cluster": cluster,
            "group": group_names[group],
            "assigned": group_names[assigned],
            "misassigned": assigned != group,
        }
        for source, cluster, group, assigned in zip(tested, *columns, strict=True)
    ]


def located_bits(columns: np.ndarray, layout: Layout) -> Record:
    """The table of selected bits by channel, row and column, and the layer's extent in each."""
    arrays = {"layer_shape": np.array([layout.channels, *layout.grid])}
    return Record(arrays=arrays, tables={"selected_bits": layout.rows(columns)})


def misassigned(
    partitions: Mapping[str, tuple[list[AssignmentRow], Sequence[Source]]], framing: Framing | None
) -> Record:
    """Rows and small pictures of some misassigned images of each named partition.

    They are kept with the result, so that its report can be drawn again without the data.
    """
    rows: list[AssignmentRow] = []
    pictures = []
    for name, (table, tested) in partitions.items():
        wrong = [index for index, row in enumerate(table) if row["misassigned"]]
        for index in wrong[:: math.ceil(len(wrong) / MOST_SHOWN) or 1]:
            rows.append({**table[index], "partition": name})
            pictures.append(_thumbnail(tested[index].picture, framing))
    arrays = {"misassigned/pictures": np.stack(pictures)} if pictures else {}
    return Record(arrays=arrays, tables={"misassigned": rows})


def _thumbnail(picture: AnyPicture, framing: Framing | None) -> np.ndarray:
    """``[row, column, RGB]`` grey levels. A flat row is shown as a square if it is one."""
    image = unit_range(load_pixels([picture], framing)[0]).float()
    if image.ndim == 1:
        side = math.isqrt(len(image))
        image = image.view(side if side**2 == len(image) else 1, -1)
    image = channels_first(image.reshape(-1, *image.shape[-2:]))
    image = image[:3] if len(image) >= 3 else image[:1].expand(3, -1, -1)
    size = _THUMBNAIL_SIDE, _THUMBNAIL_SIDE
    small = functional.interpolate(image[None], size, mode="bilinear", antialias=True)
    return to_levels(torch.clamp(small[0], 0, 1)).permute(1, 2, 0).numpy()
