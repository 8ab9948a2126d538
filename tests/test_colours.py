import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from bitexp import InputError
from bitexp.data.colours import eight_bit
from bitexp.data.pictures import check_pictures
from bitexp.store import Store, digest, digest_bytes

GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)
WIDE = GREY.astype(np.uint16)
STROKE = (GREY % 3 == 0).astype(np.uint8)


def read(path="a.png"):
    check_pictures([Path(path)], Store.at())
    with Image.open(path) as image:
        return np.asarray(eight_bit(image, 1))


def save_deep_colour(values):
    """Pillow cannot write 16-bit RGB."""
    rows = b"".join(b"\0" + np.repeat(row, 3).astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0)
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"):
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    Path("a.png").write_bytes(content)


def save_deep_grey(values):
    Image.fromarray(values).save("a.png")


@pytest.mark.parametrize("colours", [1, 3])
@pytest.mark.parametrize(("ink", "expected"), [(0, 255 - GREY), (255, GREY)])
def test_ink_on_a_transparent_ground_is_visible(colours, ink, expected):
    Image.fromarray(np.dstack([np.full_like(GREY, ink)] * colours + [GREY])).save("a.png")
    assert np.array_equal(read(), expected)


@pytest.mark.parametrize("name", ["a.png", "a.gif"])
def test_a_transparent_palette_entry_shows_the_ground(name):
    image = Image.fromarray(STROKE)
    image.putpalette([0] * 6)
    image.save(name, transparency=0)
    assert np.array_equal(read(name), 255 - 255 * STROKE)


@pytest.mark.parametrize(
    ("values", "key"),
    [(STROKE, 0), (np.dstack([STROKE] * 3), (0, 0, 0)), (STROKE.astype(np.uint16) * 257, 0)],
)
def test_a_transparent_colour_shows_the_ground(values, key):
    Image.fromarray(values).save("a.png", transparency=key)
    assert np.array_equal(read(), np.where(STROKE, 1, 255))


@pytest.mark.parametrize("opacity", [0, 255])
@pytest.mark.parametrize("channels", [1, 3])
def test_an_alpha_channel_that_says_nothing_changes_no_pixel(opacity, channels):
    image = Image.fromarray(np.dstack([GREY, GREY.T, 255 - GREY]))
    expected = image.convert("L" if channels == 1 else "RGB")
    image.putalpha(opacity)
    assert np.array_equal(eight_bit(image, channels), expected)


@pytest.mark.parametrize("save", [save_deep_grey, save_deep_colour])
@pytest.mark.parametrize("values", [WIDE, WIDE * 16, WIDE * 16 + 32_768], ids=["8", "12", "offset"])
def test_a_few_bits_in_sixteen_are_refused_though_once_found_sound(save, values):
    save(values)
    Store.at().put(f"{digest(1, digest_bytes(Path('a.png').read_bytes()))}.image", {})
    with pytest.raises(InputError, match=r"a.png .*16-bit range.*one scale"):
        read()


@pytest.mark.parametrize("save", [save_deep_grey, save_deep_colour])
@pytest.mark.parametrize("factor", [64, 257])
def test_sixteen_bit_pictures_share_one_scale(save, factor):
    save(WIDE * factor)
    assert np.array_equal(read(), WIDE * factor // 256)


def test_a_dark_picture_that_loses_nothing_is_kept():
    save_deep_grey(WIDE // 32 * 257)
    assert np.array_equal(read(), GREY // 32)
