import gzip
import hashlib
import os
import shutil
import struct
import tarfile
import threading
import time
import zlib
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import WNIDS, write_idx_set
from torchvision import datasets, transforms

from bitexp import InputError
from bitexp.data.digits import DigitSource
from bitexp.data.folders import ImageFolder
from bitexp.data.framing import Framing
from bitexp.data.imagenet import choose_classes, find_class, synsets, wnid_of
from bitexp.data.label_list import read_labels
from bitexp.data.pictures import check_pictures
from bitexp.data.sources import IMAGE_SETS, locate
from bitexp.data.splits import hold_out
from bitexp.data.twins import find_twins
from bitexp.store import Store


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "cache")


def load(source, tmp_path):
    return DigitSource.find(str(source), tmp_path / "downloads", str(tmp_path)).load()


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def save(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(seed, 8, 8, 3)).save(path, "PNG")
    return path


@pytest.mark.parametrize(
    ("inside", "joint", "zipped"), [("", "-", False), ("", ".", True), ("MNIST/raw", "-", True)]
)
def test_idx_sets_as_people_have_them(tmp_path, digits, inside, joint, zipped):
    write_idx_set(
        tmp_path / "set" / inside, digits[0][:300], digits[1][:300] + 1, 200, joint, zipped
    )
    data = load(tmp_path / "set", tmp_path)
    assert np.array_equal(data.test_images, digits[0][200:300].reshape(100, -1))
    assert np.array_equal(data.train_labels, digits[1][:200]) and data.classes[0] == 1


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda b: b[:-9], "truncated"),
        (lambda b: gzip.compress(gzip.decompress(b)[:-1]), "truncated"),
        (lambda b: gzip.compress(b"<html>not found</html>"), "not an idx file"),
        (lambda b: gzip.compress(bytes([0, 0, 8, 1, 0, 0, 0, 1, 5])), "holds 1 labels"),
    ],
)
def test_a_damaged_idx_file_is_named(tmp_path, digits, damage, cause):
    folder = write_idx_set(tmp_path / "set", digits[0][:300], digits[1][:300], 200, zipped=True)
    path = folder / "t10k-labels-idx1-ubyte.gz"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"{path.name}.*{cause}"):
        load(folder, tmp_path)


def test_mnist_5k_has_a_fixed_split(tmp_path):
    data = load("mnist-5k", tmp_path)
    assert set(np.bincount(data.train_labels)) == {400} and set(np.bincount(data.test_labels)) == {
        100
    }


@pytest.mark.parametrize(
    ("name", "dataset"), [("mnist", datasets.MNIST), ("fashion-mnist", datasets.FashionMNIST)]
)
def test_downloads_are_checksummed_and_kept(tmp_path, digits, monkeypatch, name, dataset):
    served = write_idx_set(tmp_path / "served", digits[0][:300], digits[1][:300], 200, zipped=True)
    with serving(served) as url:
        monkeypatch.setattr(dataset, "mirrors", [url])
        with pytest.raises(InputError, match="pass their folder as --data DIR"):
            load(name, tmp_path)
        monkeypatch.setattr(
            dataset, "resources", [(path.name, md5(path)) for path in served.iterdir()]
        )
        first = load(name, tmp_path)
    assert first.digest == load(name, tmp_path).digest == load(served, tmp_path).digest


def test_imagenette_downloads(tmp_path, monkeypatch):
    for seed, side in enumerate(("train", "val")):
        save(tmp_path / "imagenette2-320" / side / WNIDS[0] / "a.JPEG", seed)
    with tarfile.open(archive := tmp_path / "imagenette2-320.tgz", "w:gz") as tar:
        tar.add("imagenette2-320")
    with serving(tmp_path) as url:
        monkeypatch.setitem(
            datasets.Imagenette._ARCHIVES, "320px", (url + archive.name, md5(archive))
        )
        assert (
            ImageFolder(locate("imagenette", IMAGE_SETS, tmp_path / "downloads")).classes
            == WNIDS[:1]
        )


@given(st.integers(20, 90), st.integers(20, 90))
def test_framing_equals_torchvision(width, height):
    image = Image.fromarray(noise(0, height, width, 3))
    expected = (
        image if image.size == (28, 28) else transforms.CenterCrop(28)(transforms.Resize(32)(image))
    )
    assert np.array_equal(Framing(height=28, width=28, resize=(32, 32)).apply(image), expected)


def test_every_kind_of_image_file_gives_the_same_pixels(tmp_path, store):
    grey = noise(0, 8, 8)
    plain, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 6
    plain.save("grey.PNG")
    plain.convert("RGBA").save("rgba.png")
    plain.convert("LA").save("alpha.png")
    plain.convert("P").save("palette.png", transparency=3)
    plain.convert("RGB").convert("CMYK").save("cmyk.tif")
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    plain.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=turned)
    plain.save("misnamed.JPEG", "PNG")
    plain.save("żółć 猫.bmp")
    (tmp_path / "link.png").symlink_to("grey.PNG")
    (tmp_path / "._resource.png").write_bytes(b"junk")
    folder = ImageFolder(tmp_path)
    sources = folder.sources(folder.classes, store, seed=0)
    assert len(sources) == 10
    for source in sources:
        assert np.array_equal(
            source.picture.pixels(Framing(height=8, width=8, resize=(9, 9))), np.dstack([grey] * 3)
        ), source


def test_all_unreadable_files_are_named(tmp_path, store):
    Image.fromarray(noise(0, 200, 200, 3)).save("whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:-4000])
    (tmp_path / "empty.png").touch()
    (tmp_path / "dangling.png").symlink_to("nowhere")
    content = save(tmp_path / "small.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 12_000, 12_000) + content[24:29]
    (tmp_path / "huge.png").write_bytes(
        content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    )
    with pytest.raises(
        InputError, match=r"4 of the images.*cut.jpg.*dangling.png.*empty.png.*huge.png \(12000 x"
    ):
        check_pictures(sorted(tmp_path.glob("*.*g")), store)


def test_train_and_val_folders_hidden_files_links_and_duplicates(tmp_path, store):
    root = tmp_path / "set"
    for seed, name in enumerate(
        [
            "train/cat/a.png",
            "train/cat/deep/b.png",
            "Val/cat/c.png",
            "train/.cache/d.png",
            "../dogs/e.png",
        ]
    ):
        save(root / name, seed)
    (root / "train/dog").symlink_to(tmp_path / "dogs")
    (root / "train/cat/deep/loop").symlink_to(root / "train/cat")
    (root / "train/cat/notes.txt").touch()
    folder = ImageFolder(root)
    sides = [(s.label, s.is_test) for s in folder.sources(folder.classes, store, seed=0)]
    assert sides == [("cat", False), ("cat", False), ("cat", True), ("dog", False)]
    assert "notes.txt" in folder.notes[0]
    shutil.copy(root / "Val/cat/c.png", root / "train/cat/copy.png")
    with pytest.raises(InputError, match=r"both sides.*copy.png = .*c.png"):
        folder.sources(["cat"], store, seed=0)
    assert len(folder.sources(["cat"], store, seed=0, drop_duplicates=True)) == 3


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(0, 99))
def test_the_split_is_stratified_and_keeps_copies_together(sizes, seed):
    labels = np.repeat(range(len(sizes)), sizes).tolist()
    held = hold_out(labels * 2, [*range(len(labels))] * 2, seed).reshape(2, -1)
    assert np.array_equal(*held)
    assert np.array_equal(hold_out(labels[::-1], range(len(labels))[::-1], seed)[::-1], held[0])
    counts, sizes = np.bincount(labels, held[0]), np.array(sizes)
    assert np.array_equal(counts[sizes >= 5], np.round(sizes[sizes >= 5] / 5))
    assert counts[sizes < 5].sum() == round(sizes[sizes < 5].sum() / 5)


@pytest.mark.parametrize(
    "wanted", ["n01728572", "N01728572", "52", "Thunder_Snake", "worm snake", "thunder"]
)
def test_classes_by_wnid_index_or_name(wanted):
    assert find_class(wanted, WNIDS) == "n01728572"
    assert find_class(wanted, ["tench", "thunder snake"]) == "thunder snake"


def test_ambiguous_and_unknown_classes_list_the_choices():
    with pytest.raises(InputError, match=r"ambiguous: thunder snake \(n01728572\), ringneck snake"):
        find_class("snake", WNIDS)
    with pytest.raises(InputError, match=r"unknown class 'trout'.*tench"):
        find_class("trout", WNIDS)
    assert find_class("0", ["0", *WNIDS]) == "0"


def test_a_flat_val_folder_meets_trains_classes_and_our_own_output_is_no_class(tmp_path, store):
    for seed, name in enumerate(
        ["train/n01440764/a.png", "train/mlruns/x.png", "val/b.png", "val/c.png"]
    ):
        save(tmp_path / "set" / name, seed)
    (tmp_path / "list").write_text("b.png 0\nc.png 0\n")
    assert ImageFolder(tmp_path / "set", tmp_path / "list").classes == ["n01440764"]
    with pytest.raises(InputError, match="--labels"):
        ImageFolder(tmp_path / "set")
    (tmp_path / "set/val").rename(tmp_path / "set/eval")
    with pytest.raises(InputError, match="a split needs train and one of"):
        ImageFolder(tmp_path / "set")


def test_the_three_sets_have_their_sizes():
    for name, classes, tops in (("random", 100, 100), ("broad", 254, 5), ("subclasses", 71, 5)):
        chosen = choose_classes([name], list(synsets()), 0)
        assert (len(chosen), len(set(chosen.values()))) == (classes, tops)


@pytest.mark.parametrize(
    "text",
    [
        "a.JPEG 0\nb c.JPEG 52\n",
        "\ufeffa.png\t0\r\n\r\nb c.png\t52 \r\n",
        'file,label\n"a.JPEG", 0\n"b c.JPEG", 52',
        "val/A.jpeg;n01440764\nval\\b c;n01728572\nother.JPEG;1\n",
        "ImageId,PredictionString\na,n01440764 1 2 3 4\nb c,n01728572 1 2 3 4\n",
        "n01440764\nn01728572\n",
        ",label,width,file\n0,0,640,a.JPEG\n1,52,480,b c.JPEG\n",
    ],
)
def test_label_lists_as_people_save_them(tmp_path, text):
    (tmp_path / "list").write_text(text, newline="")
    images = [tmp_path / "a.JPEG", tmp_path / "b c.JPEG"]
    assert list(map(wnid_of, read_labels(tmp_path / "list", images).values())) == WNIDS[:2]


def test_a_label_list_matches_train_folders_of_the_same_name(tmp_path, store):
    name = "cafe\u0301  noir"
    for shade, file in enumerate([f"train/{name}/a.png", "val/b.png"]):
        (tmp_path / "set" / file).parent.mkdir(parents=True)
        Image.new("L", (8, 8), shade).save(tmp_path / "set" / file)
    (tmp_path / "list").write_text(f"b.png,{name}", encoding="utf-8")
    folder = ImageFolder(tmp_path / "set", tmp_path / "list")
    sources = folder.sources(folder.classes, store, seed=0)
    assert {(source.label, source.is_test) for source in sources} == {(name, False), (name, True)}


def test_class_names_that_look_the_same_are_one_class(tmp_path):
    (tmp_path / "list").write_text("a,caf\xe9 noir\nb,cafe\u0301\xa0noir\n", encoding="utf-8")
    labels = read_labels(tmp_path / "list", [tmp_path / "a.JPEG", tmp_path / "b.JPEG"])
    assert set(labels.values()) == {"caf\xe9 noir"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("490\n361\n", "bare numbers"),
        ("a 0\n", "no line .* b.JPEG"),
        ("a,640,cat\nb,480,dog\n", "more than two columns"),
        ("f,label,note\na,,x\nb,cat,", "a.JPEG"),
        ("a 0\nb 1\na 2\n", "two different"),
    ],
)
def test_ambiguous_label_lists_name_the_cause(tmp_path, text, cause):
    (tmp_path / "list").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_labels(tmp_path / "list", [tmp_path / "a.JPEG", tmp_path / "b.JPEG"])


def test_damagenets_layout_and_framing(real_data, store):
    root = real_data / "damagenet"
    folder = ImageFolder(root / "clean", root / "val_damagenet.txt")
    (source,) = folder.sources(folder.classes, store, seed=0)
    (twin,) = find_twins(root / "DAmageNet", [source.picture], store).values()
    framing = Framing(height=224, width=224, resize=(256, 256)).as_damagenet()
    assert source.label == "725"
    # DAmageNet's budget is a tenth of the range; a wrong filter or offset gives over 100 levels.
    assert np.abs(twin.pixels(framing).astype(int) - source.picture.pixels(framing)).max() <= 26


def test_an_unchanged_file_is_not_read_again_and_a_changed_one_is(tmp_path, monkeypatch):
    monkeypatch.setattr("bitexp.data.pictures._SETTLED_NANOSECONDS", 0)
    path, store = tmp_path / "a.bmp", Store.at()
    Image.new("L", (4, 4), 0).save(path)
    first, facts = check_pictures([path], store), path.stat()
    with monkeypatch.context() as patch:
        patch.setattr(type(path), "read_bytes", None)
        assert check_pictures([path], store) == first
    time.sleep(0.02)
    # The same size, and the same time of modification.
    Image.new("L", (4, 4), 255).save(path)
    os.utime(path, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    assert check_pictures([path], store)[0].digest != first[0].digest
