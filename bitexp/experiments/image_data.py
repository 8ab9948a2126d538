"""The images of a sweep, from a folder or from a user's data object."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from bitexp.data.folders import ImageFolder
from bitexp.data.held_set import HeldSet, as_planes, with_each_image
from bitexp.data.labelled import Source, for_validation
from bitexp.data.randomness import own_randomness
from bitexp.data.scaling import Scaling
from bitexp.data.sides import HUGGING_FACE_PREFIX, split_data
from bitexp.data.sources import IMAGE_SETS, locate
from bitexp.data.streams import open_stream
from bitexp.errors import InputError, printable
from bitexp.progress import say
from bitexp.settings.images import ImageSettings
from bitexp.store import Store


@dataclass(frozen=True)
class Splits:
    """The sources as they are tested and, in a search, the training side split once more."""

    tested: list[Source]
    validated: list[Source]

    def of(self, validating: bool) -> list[Source]:
        """The sources on which an experiment scores its points."""
        return self.validated if validating else self.tested


def open_images(settings: ImageSettings, store: Store) -> ImageFolder | HeldSet:
    """A folder, of which nothing is read yet, or a data object, which is read to its end."""
    data = settings.data
    if isinstance(data, str) and not data.startswith(HUGGING_FACE_PREFIX):
        labels = Path(settings.labels).expanduser() if settings.labels else None
        folder = ImageFolder(locate(data, IMAGE_SETS, store.downloads), labels)
        say(f"Classes in {printable(data)}: {len(folder.classes):,}", quiet=settings.quiet)
        return folder
    if settings.labels:
        raise InputError("labels is a list for a flat folder; a data set brings its own")
    # Workers read the images from here, so it has to be in the cache that they share.
    store.entries.mkdir(parents=True, exist_ok=True)
    with own_randomness(settings.seed):
        sides = [side for side in split_data(data) if side is not None]
        return HeldSet(
            (with_each_image(open_stream(side), as_planes) for side in sides),
            Scaling(settings.mean or (0.0,), settings.std or (1.0,)),
            per_class=settings.images_per_class,
            folder=store.entries,
        )


def read_splits(
    images: ImageFolder | HeldSet, classes: Iterable[str], settings: ImageSettings, store: Store
) -> Splits:
    """The images of some classes, each checked once."""
    seed, drop_duplicates = settings.seed, settings.drop_duplicates
    if isinstance(images, HeldSet):
        tested = images.sources(classes, seed=seed, drop_duplicates=drop_duplicates)
    else:
        tested = images.sources(
            classes,
            store,
            seed=seed,
            per_class=settings.images_per_class,
            drop_duplicates=drop_duplicates,
            quiet=settings.quiet,
        )
    return Splits(tested, [] if settings.sampler == "grid" else for_validation(tested, seed))
