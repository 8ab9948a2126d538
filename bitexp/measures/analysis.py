"""One model on one set of images: what every measure is given."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module

import numpy as np

from bitexp.analysis.labels import label_mismatch
from bitexp.data.labelled import AnyPicture, Source, pictures_of
from bitexp.errors import NotApplicableError
from bitexp.models.subject import Subject
from bitexp.pipeline.quantities import VERDICT, Quantity
from bitexp.pipeline.steps import Pipeline
from bitexp.records import Record
from bitexp.settings.measures import MEASURES, MeasureOptions


@dataclass(frozen=True)
class Analysis:
    """Selection and fitting see the training side only.

    ``outputs`` gives each class's position among the model's outputs, or the reason that there is
    none. With ``has_own_split``, the model may have been trained on the training side.
    """

    pipeline: Pipeline
    sources: list[Source]
    classes: list[str]
    outputs: dict[str, int] | str
    has_own_split: bool
    options: MeasureOptions

    @property
    def subject(self) -> Subject:
        """The model under study."""
        return self.pipeline.subject

    @cached_property
    def is_test(self) -> np.ndarray:
        """Whether each image is on the test side."""
        return np.array([source.is_test for source in self.sources])

    @cached_property
    def class_of(self) -> np.ndarray:
        """Each image's class, as a position in ``classes``."""
        positions = {name: index for index, name in enumerate(self.classes)}
        return np.array([positions[source.label] for source in self.sources])

    @property
    def judged_rows(self) -> np.ndarray:
        """The images for accuracy: all, unless the model may have seen the training side."""
        return np.flatnonzero(self.is_test | (not self.has_own_split))

    def pictures(self, rows: np.ndarray) -> list[AnyPicture]:
        """The images in some rows."""
        return pictures_of([self.sources[row] for row in rows])

    def targets(self, rows: np.ndarray) -> np.ndarray:
        """The images' classes as outputs. Labels that the model contradicts are refused."""
        if isinstance(self.outputs, str):
            raise NotApplicableError(self.outputs)
        targets = np.array([self.outputs[self.sources[row].label] for row in rows])
        self.pipeline.fill(self.pictures(rows), wanted=self.by_products)
        if reason := label_mismatch(targets, self.pipeline.predictions(self.pictures(rows))):
            raise NotApplicableError(reason)
        return targets

    @property
    def by_products(self) -> list[Quantity]:
        """What a pass should keep besides its own quantities, to save later measures another."""
        latent = [self.subject.latent] if self.subject.latent else []
        wants_latent = {"smearing", "h_c", "detection"} & set(self.options.measures)
        verdict = [] if isinstance(self.outputs, str) else [VERDICT]
        return [*(latent if wants_latent else []), *verdict]

    def check(self) -> None:
        """Refuses options that do not fit the model or the images, before any long work."""
        for name in self.options.measures:
            module = import_module(MEASURES[name].module)
            if hasattr(module, "check"):
                attempt(name, lambda check=module.check: check(self) or Record())  # type: ignore[misc]

    def measure(self, name: str) -> Record:
        """One measure's record, which holds only a note if the measure does not apply."""
        with self.subject.in_use():
            return attempt(name, lambda: import_module(MEASURES[name].module).measure(self))

    def run(self) -> Record:
        """Every measure that was asked for, in one record."""
        # Bits come first, since their pass also yields what the others need.
        order = sorted(self.options.measures, key=lambda name: name != "fiedler")
        records = {name: self.measure(name) for name in order}
        return combined([records[name] for name in self.options.measures])


def attempt(name: str, measure: Callable[[], Record]) -> Record:
    """A measure's record, or a note on why it does not apply."""
    try:
        return measure()
    except NotApplicableError as reason:
        return Record(notes=[f"{name} skipped: {reason}"])


def combined(records: list[Record]) -> Record:
    """The results of several measures, with each note once."""
    whole = Record()
    for record in records:
        whole.absorb(record)
    whole.notes = list(dict.fromkeys(whole.notes))
    return whole
