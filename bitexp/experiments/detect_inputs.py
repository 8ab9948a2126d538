"""The models and images of a detection sweep, read and checked."""

from dataclasses import dataclass, replace
from pathlib import Path

from bitexp.data.imagenet import choose_classes
from bitexp.data.labelled import AnyPicture, Source, in_eight_bits, load_pixels
from bitexp.data.layout import image_files
from bitexp.data.pictures import Picture, check_pictures
from bitexp.data.twins import find_twins
from bitexp.detection.design import FEWEST_PAIRS
from bitexp.errors import InputError
from bitexp.experiments.image_data import Splits, open_images, read_splits
from bitexp.experiments.studied_models import Checkpoints, StudiedModel
from bitexp.measures.detection import Readable
from bitexp.settings.images import DetectSettings
from bitexp.store import Store, digest, digest_bytes


@dataclass(frozen=True)
class DetectInputs:
    """Sources have their top-level labels. ``digests`` identify the other images.

    ``features`` are those that were asked for and that the model and the images allow.
    """

    checkpoints: Checkpoints
    readable: Readable
    features: tuple[str, ...]
    splits: Splits
    supplied: dict[str, Picture]
    calibration: list[Picture]
    digests: dict[str, str]
    notes: list[str]

    @classmethod
    def read(
        cls, settings: DetectSettings, store: Store, *, needs_gradients: bool
    ) -> "DetectInputs":
        """Refuses a model that cannot be attacked, and too few images."""
        images, validating = open_images(settings, store), settings.sampler != "grid"
        top_labels = choose_classes(settings.classes, images.classes, settings.seed)
        if settings.selection == "separate" and len(set(top_labels.values())) < 2:
            raise InputError(
                "--selection separate selects against classes, so it needs two or more"
            )
        automatic = settings.framing == "auto" and bool(settings.adversarial)
        checkpoints = Checkpoints.load(
            settings,
            images,
            store,
            as_damagenet=automatic or settings.framing == "damagenet",
            needs_gates=False,
        )
        model = list(checkpoints.models.values())[-1]
        readable = Readable.of(model.subject)
        if needs_gradients or settings.adaptive:
            model.subject.require_gradients()
        read = read_splits(images, top_labels, settings, store)
        splits = Splits(*(_relabelled(read.of(side), top_labels) for side in (False, True)))
        _check_counts(splits.of(validating), "validation" if validating else "test")
        notes, digests, supplied, calibration = [model.describe(), *images.notes], {}, {}, []
        if settings.adversarial:
            originals = [source.picture for source in splits.tested]
            supplied = find_twins(Path(settings.adversarial).expanduser(), originals, store)
            digests["adversarial"] = digest({k: twin.digest for k, twin in supplied.items()})
            notes.append(f"{len(supplied)} of {len(originals)} images have a supplied twin.")
        if settings.calibration:
            calibration = _calibration(settings.calibration, splits.tested, model, store)
            digests["calibration"] = digest(sorted(picture.digest for picture in calibration))
            notes.append(
                f"Thresholds are set on {len(calibration)} images that are not in the data."
            )
        features = _usable_features(settings, readable)
        return cls(checkpoints, readable, features, splits, supplied, calibration, digests, notes)


def _usable_features(settings: DetectSettings, readable: Readable) -> tuple[str, ...]:
    """Without gates the baselines need one trial. By default, stability is for pictures alone."""
    if not readable.gates:
        return ("stability" if readable.takes_pictures else "selected",)
    if not readable.takes_pictures and "features" not in settings.model_fields_set:
        return ("selected",)
    for features in settings.features:
        readable.quantities(features, None)
    return settings.features


def _calibration(
    folder: str, sources: list[Source], model: StudiedModel, store: Store
) -> list[Picture]:
    """The folder's distinct images that are not in the data too."""
    framing = model.pipeline.framing
    if framing is None:
        raise InputError("calibration takes pictures, but the data's images are not pictures")
    are_files = isinstance(sources[0].picture, Picture)

    def identity(picture: AnyPicture) -> str:
        # A data set's images have no files, so only their pixels can be compared.
        if are_files:
            return picture.digest
        return digest_bytes(load_pixels([picture], framing).contiguous().numpy())

    used = {identity(source.picture) for source in sources}
    found = check_pictures(image_files([Path(folder).expanduser()]), store)
    distinct = {identity(picture): picture for picture in found}
    if not (new := [picture for each, picture in distinct.items() if each not in used]):
        raise InputError(f"{folder} holds no image that is not in the data too")
    return new


def _relabelled(sources: list[Source], labels: dict[str, str]) -> list[Source]:
    return [replace(s, picture=in_eight_bits(s.picture), label=labels[s.label]) for s in sources]


def _check_counts(sources: list[Source], held_out: str) -> None:
    held = sum(source.is_test for source in sources)
    if min(held, len(sources) - held) < FEWEST_PAIRS:
        raise InputError(
            f"there are {len(sources) - held} training and {held} {held_out} images; detection "
            f"needs {FEWEST_PAIRS} of each"
        )
