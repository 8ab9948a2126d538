from pathlib import Path

import pytest
from PIL import Image

from bitexp import InputError
from bitexp.data.folders import ImageFolder
from bitexp.store import Store

BOTH_SIDES = {"train/0.png": "cat", "train/1.png": "dog", "val/0.png": "dog", "val/1.png": "cat"}


def write_images(names):
    for shade, name in enumerate(names):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), shade).save(Path("set", name), "PNG")


def write_list(rows):
    Path("list.csv").write_text("".join(f"{file},{label}\n" for file, label in rows))
    return Path("list.csv")


def labels_of(label_list=None, root="set"):
    folder = ImageFolder(Path(root), label_list)
    sources = folder.sources(folder.classes, Store.at(), seed=0)
    return {Path(s.picture.path).relative_to("set").as_posix(): s.label for s in sources}


@pytest.mark.parametrize("start", ["", "./", "set/", "../set/", "/elsewhere/data/", "C:\\data\\"])
def test_listed_paths_match_with_their_folders(start):
    write_images(BOTH_SIDES)
    label_list = write_list((start + file, label) for file, label in BOTH_SIDES.items())
    assert labels_of(label_list) == BOTH_SIDES
    assert labels_of(label_list, "set/val") == {"val/0.png": "dog", "val/1.png": "cat"}


def test_folders_above_the_nearest_tell_files_apart_too():
    expected = {file.replace("/", "/images/"): label for file, label in BOTH_SIDES.items()}
    write_images(expected)
    assert labels_of(write_list(expected.items())) == expected


@pytest.mark.parametrize(
    ("files", "root", "cause"),
    [
        (["train/0.png", "train/1.png"], "set", r"no line .* 0.png, 1.png in set.val"),
        (["train/0.png", "train/1.png"], "set/val", "no line"),
        (["val/0.png", "other/1.png"], "set/val", r"no line .* 1.png"),
        (["0.png", "1.png"], "set", r"line 1: 0.png could be .*train.* or .*val"),
    ],
)
def test_a_line_never_labels_another_folders_file(files, root, cause):
    write_images(BOTH_SIDES)
    with pytest.raises(InputError, match=cause):
        labels_of(write_list(zip(files, ["cat", "dog"], strict=True)), root)


def test_a_renamed_folder_still_matches():
    write_images(["a.png", "b.png"])
    rows = [("old/a.png", "cat"), ("old/b.png", "dog")]
    assert labels_of(write_list(rows)) == {"a.png": "cat", "b.png": "dog"}


def test_extensions_tell_files_of_one_stem_apart():
    expected = {"a.png": "cat", "a.jpg": "dog"}
    write_images(expected)
    assert labels_of(write_list(expected.items())) == expected
    with pytest.raises(InputError, match=r"no line .* a.jpg"):
        labels_of(write_list([("a.png", "cat")]))


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["Beagle", "beagle", "beagle", "pug"], ["beagle", "beagle", "beagle", "pug"]),
        (["sea lion", "Sea_Lion", "sea lion", "pug"], ["sea lion", "sea lion", "sea lion", "pug"]),
        (["A", "a", "B", "b"], ["A", "a", "B", "b"]),
        (["Cardigan", "cardigan", "pug", "pug"], ["Cardigan", "cardigan", "pug", "pug"]),
    ],
)
def test_spellings_in_a_list_are_one_class_unless_case_is_the_difference(written, expected):
    files = [f"{number}.png" for number in range(4)]
    write_images(files)
    label_list = write_list(zip(files, written, strict=True))
    assert labels_of(label_list) == dict(zip(files, expected, strict=True))
    assert bool(ImageFolder(Path("set"), label_list).notes) == (written != expected)


def test_invisible_characters_make_no_new_class():
    files = ["0.png", "1.png", "2.png"]
    write_images(files)
    label_list = write_list(zip(files, ["pug", "pug\0", "\u200bpug"], strict=True))
    assert labels_of(label_list) == dict.fromkeys(files, "pug")


def test_spellings_of_folders_are_one_class():
    expected = {"train/Beagle/a.png": "Beagle", "val/beagle/b.png": "Beagle"}
    write_images(expected)
    assert labels_of() == expected


@pytest.mark.parametrize("label_list", [None, Path("set/val/val_annotations.txt")])
def test_tiny_imagenets_layout(label_list):
    train = {f"train/{wnid}/images/{wnid}_0.JPEG": wnid for wnid in ("n01443537", "n01629819")}
    val = {"val/images/val_0.JPEG": "n01629819", "val/images/val_1.JPEG": "n01443537"}
    write_images([*train, *val, "test/images/test_0.JPEG"])
    Path("set/wnids.txt").write_text("n01443537\nn01629819\n")
    Path("set/train/n01443537/n01443537_boxes.txt").write_text("n01443537_0.JPEG\t0\t1\t6\t7\n")
    Path("set/val/val_annotations.txt").write_text(
        "".join(f"{Path(file).name}\t{wnid}\t0\t1\t6\t7\n" for file, wnid in val.items())
    )
    assert labels_of(label_list) == train | val
    assert labels_of(label_list, "set/val") == val
