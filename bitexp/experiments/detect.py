"""The detection sweep: a trial is an attack, its epsilon if it has one, a layer and a k."""

from collections import defaultdict
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from bitexp.analysis.detection import DETECTION_METRICS, FEWEST_PAIRS, Detection, DetectionOptions
from bitexp.analysis.ranking import MEASURES, weighted_measures
from bitexp.analysis.views import Samples, Twins
from bitexp.attacks.base import grey_levels
from bitexp.attacks.carlini_wagner import CarliniWagner
from bitexp.attacks.linf import FGSM, PGD
from bitexp.bits.detector import BitDetector
from bitexp.data.imagenet import choose_classes
from bitexp.data.pictures import Picture
from bitexp.data.twins import find_twins
from bitexp.errors import InputError
from bitexp.experiments.base import Axis, Stage
from bitexp.experiments.features import CLEAN, Reader, Variant
from bitexp.experiments.photographs import PhotographExperiment, ScoreEachK
from bitexp.experiments.saved_detector import describe_detector
from bitexp.models.taps import Tap
from bitexp.records import Point, Record
from bitexp.settings.images import DetectSettings
from bitexp.settings.values import Span, brief
from bitexp.store import Store, digest, make_key

# Images in a job, chosen so that an interruption loses seconds of work.
_SHARDS = {"fgsm": 64, "pgd": 16, "cw": 4, "supplied": 64}
_WITH_EPSILON = ("fgsm", "pgd")
_KINDS = ("clean", "attacked", "noise")


@dataclass(frozen=True)
class Layer:
    """The source images as one model's layer sees them."""

    reader: Reader
    tap: Tap
    pictures: list[Picture]
    labels: np.ndarray
    is_test: np.ndarray
    options: DetectionOptions

    def detection(self, store: Store) -> Detection:
        clean = self.reader.view(store, self.pictures, CLEAN, self.tap)
        return Detection(clean, self.labels, self.is_test, self.options)

    def twins(self, store: Store, variant: Variant) -> Twins:
        versions = variant, replace(variant, noise=True)
        attacked, noise = (self.reader.view(store, self.pictures, v, self.tap) for v in versions)
        return Twins(attacked, noise, np.array([variant.covers(p) for p in self.pictures]))

    def fit(self, variants: list[Variant], store: Store, ks: list[int]) -> list[Record]:
        """A detector of the pooled variants for each k."""
        return self.detection(store).records([self.twins(store, v) for v in variants], ks)


class Detect(PhotographExperiment):
    kind = "detect"

    def __init__(self, settings: DetectSettings, store: Store) -> None:
        super().__init__(settings, store)
        self.settings = settings
        self.options = DetectionOptions(
            settings.pairs, settings.negatives, settings.selection, settings.seed
        )
        for epsilon in settings.epsilons:
            grey_levels(epsilon)
        single = [name for name in settings.attacks if name != "all"] or ["fgsm", "pgd", "cw"]
        if settings.adversarial:
            single.append("supplied")
        self.single = list(dict.fromkeys(single))
        attacks = (*self.single, *(["all"] if "all" in settings.attacks else []))
        self.top_labels = choose_classes(settings.classes, self.folder.classes, settings.seed)
        if settings.selection == "separate" and len(set(self.top_labels.values())) < 2:
            raise InputError(
                "--selection separate selects against classes, so it needs two or more"
            )
        automatic = settings.framing == "auto" and bool(settings.adversarial)
        self.load_models(as_damagenet=automatic or settings.framing == "damagenet")
        self.load_sources(self.top_labels)
        self._check_counts()
        root = self.folder.root
        # A trial's files name its images, so renamed images make a new trial.
        self._names = digest([str(Path(s.picture.path).relative_to(root)) for s in self.sources])
        self.supplied: dict[str, Picture] = {}
        if settings.adversarial:
            originals = [source.picture for source in self._sources[False]]
            self.supplied = find_twins(Path(settings.adversarial).expanduser(), originals, store)
            self.digests["adversarial"] = digest(
                {k: twin.digest for k, twin in self.supplied.items()}
            )
            self.notes.append(
                f"{len(self.supplied)} of {len(originals)} images have a supplied twin."
            )
        self.digests["labels"] = digest(self.top_labels)
        self.axes = {
            "attack": Axis("attacks", attacks, choices=(*_SHARDS, "all")),
            "epsilon": Axis("epsilons", settings.epsilons),
        } | self.axes
        self.metrics = [*DETECTION_METRICS, "grey_levels"]
        self.title = f"{','.join(attacks)} eps={brief(settings.epsilons)} k={brief(settings.k)}"

    def _check_counts(self) -> None:
        held = sum(source.is_test for source in self.sources)
        if min(held, len(self.sources) - held) < FEWEST_PAIRS:
            raise InputError(
                f"there are {len(self.sources) - held} training and {held} "
                f"{'validation' if self.validating else 'test'} images; detection needs "
                f"{FEWEST_PAIRS} of each"
            )

    def _members(self, point: Point) -> list[str]:
        return sorted(self.single) if point["attack"] == "all" else [point["attack"]]

    def canonical(self, point: Point) -> Point:
        if not any(name in _WITH_EPSILON for name in self._members(point)):
            return {name: value for name, value in point.items() if name != "epsilon"}
        if isinstance(self.settings.epsilons, Span):
            low, high = map(grey_levels, self.settings.epsilons)
            return point | {"epsilon": min(max(round(point["epsilon"] * 255), low), high) / 255}
        return point

    def _variants(self, point: Point) -> dict[str, Variant]:
        settings, epsilon = self.settings, grey_levels(point.get("epsilon", 0)) / 255
        variants = {
            "fgsm": Variant(FGSM(epsilon)),
            "pgd": Variant(PGD(epsilon, settings.pgd_steps)),
            "cw": Variant(CarliniWagner(settings.cw_rounds, settings.cw_steps)),
            "supplied": Variant(supplied=self.supplied),
        }
        return {name: variants[name] for name in self._members(point)}

    def _layer(self, point: Point, *, test_only: bool = False) -> Layer:
        sources = [source for source in self.sources if source.is_test or not test_only]
        labels = np.array([self.top_labels[source.label] for source in sources])
        pictures, is_test = [s.picture for s in sources], np.array([s.is_test for s in sources])
        return Layer(
            self.reader(point), self.taps[point["layer"]], pictures, labels, is_test, self.options
        )

    def key(self, point: Point) -> str:
        attacks = [
            repr(variant.attack) if variant.attack else self.digests["adversarial"]
            for variant in self._variants(point).values()
        ]
        data = self._digests[self.validating], self.digests["labels"], self._names
        return make_key(
            "detect",
            [*self.reader_identity(point), self.reader(point).spec.weights],
            data,
            attacks,
            astuple(self.options),
            point,
        )

    def plan(self, points: list[Point]) -> list[Stage]:
        # Finished points need their bits too, to be tested on each other's attacks.
        needed: dict[Reader, dict[str, dict[Variant, None]]] = defaultdict(
            lambda: defaultdict(dict)
        )
        fits: dict[tuple, ScoreEachK] = {}
        for point in points:
            variants = self._variants(point)
            for name, variant in variants.items():
                needed[self.reader(point)][name] |= {
                    variant: None,
                    replace(variant, noise=True): None,
                }
            if not self.is_done(point):
                shared = tuple(value for name, value in point.items() if name != "k")
                if shared not in fits:
                    fits[shared] = ScoreEachK(
                        partial(self._layer(point).fit, list(variants.values())), {}
                    )
                fits[shared].keys[point["k"]] = self.key(point)
        pictures, stages = [source.picture for source in self.sources], []
        for reader, attacks in needed.items():
            stages.append(self.extraction("clean", reader, pictures, [CLEAN], whole=True))
            stages += [
                self.extraction(name, reader, pictures, list(each), whole=True, shard=_SHARDS[name])
                for name, each in attacks.items()
            ]
        return [*stages, Stage("fitting", "trials", list(fits.values()))]

    def record(self, point: Point) -> Record:
        record, tap = super().record(point), self.taps[point["layer"]]
        record.params["layer_name"] = tap.name
        if "epsilon" in point:
            record.metrics["grey_levels"] = grey_levels(point["epsilon"])
        if record.group("detector"):
            weights = self.weight_digests[point.get("weights", "")]
            record.tables["detector"] = [
                describe_detector(self.reader(point), self.preprocessing, weights, tap)
            ]
        if "svm_scores" in record.arrays:
            root, sources = self.folder.root, self.sources
            columns = (record.arrays[name].tolist() for name in ("sources", "kinds", "svm_scores"))
            record.tables["scores"] = [
                {
                    "image": str(Path(sources[i].picture.path).relative_to(root)),
                    "kind": _KINDS[kind],
                    "score": score,
                }
                for i, kind, score in zip(*columns, strict=True)
            ]
        return record

    def summary(self, trials: list[Record]) -> Record:
        """Each detector on the test images of every attack at its layer."""
        peers = defaultdict(list)
        for trial in trials:
            if trial.group("detector"):
                peers[trial.params.get("weights"), trial.params["layer"]].append(trial)
        rows = []
        for group in [] if self.settings.sampler != "grid" else peers.values():
            layer = self._layer(group[0].params, test_only=True)
            detection = layer.detection(self.store)
            for tested in {_condition(trial): trial for trial in group}.values():
                attacks = [
                    layer.twins(self.store, v) for v in self._variants(tested.params).values()
                ]
                samples = detection.samples(attacks, test=True, noise=False)
                rows += [_transfer(trained, tested, samples) for trained in group]
        tags = {"bitexp.leaking": "true"} if self.settings.selection == "separate" else {}
        return Record(tables={"transfer": rows}, tags=tags)

    def trial_name(self, point: Point) -> str:
        return super().trial_name(point).replace("attack=", "", 1)


def _condition(trial: Record) -> str:
    levels = trial.metrics.get("grey_levels")
    return trial.params["attack"] + ("" if levels is None else f" {levels:g}/255")


def _transfer(trained: Record, tested: Record, samples: Samples) -> dict:
    scores = BitDetector.from_arrays(trained.group("detector")).decision_function(samples.bits)
    measures = weighted_measures(samples.truth, scores, np.ones((1, len(scores))))[:, 0].tolist()
    return {
        **{
            name: trained.params[name]
            for name in ("weights", "layer", "k")
            if name in trained.params
        },
        "trained_on": _condition(trained),
        "tested_on": _condition(tested),
        **dict(zip(MEASURES, measures, strict=True)),
    }
