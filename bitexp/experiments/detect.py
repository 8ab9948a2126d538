"""The detection sweep: a trial is an attack, its epsilon if it has one, a layer and a k."""

from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from bitexp.analysis.detection import DETECTION_METRICS, FEWEST_PAIRS, DetectionOptions
from bitexp.analysis.ranking import MEASURES, weighted_measures
from bitexp.analysis.views import Samples
from bitexp.attacks.base import grey_levels
from bitexp.bits.detector import BitDetector
from bitexp.data.imagenet import choose_classes
from bitexp.data.labelled import Source, digest_sources, in_eight_bits
from bitexp.data.pictures import Picture
from bitexp.data.twins import find_twins
from bitexp.errors import InputError
from bitexp.experiments.base import Axis, Experiment, Stage
from bitexp.experiments.image_data import Splits, open_images, read_splits
from bitexp.experiments.image_jobs import ScoreEachK, filling
from bitexp.experiments.studied_models import Checkpoints, digests_of
from bitexp.measures.detection import DetectionLayer, latent_for_detection
from bitexp.models.layers import Site
from bitexp.pipeline.steps import VERDICT, Quantity
from bitexp.pipeline.variants import Variant
from bitexp.records import Point, Record
from bitexp.settings.attacks import ATTACK_NAMES, PAPER_ATTACKS, POOLED, SUPPLIED
from bitexp.settings.images import DetectSettings
from bitexp.settings.values import Span, brief
from bitexp.store import Store, digest, make_key


@dataclass(frozen=True, kw_only=True)
class Detect(Experiment):
    """``single`` names the attacks that are not the pool. Sources have their top-level labels."""

    kind = "detect"

    settings: DetectSettings
    checkpoints: Checkpoints
    latent: Site
    splits: Splits
    split_digests: dict[bool, str]
    single: tuple[str, ...]
    supplied: dict[str, Picture]

    @classmethod
    def build(cls, settings: DetectSettings, store: Store) -> Self:
        """Checks the attacks, loads the models, and reads the images and any supplied twins."""
        for epsilon in settings.epsilons:
            grey_levels(epsilon)
        named = [name for name in settings.attack_names if name != POOLED] or list(PAPER_ATTACKS)
        single = tuple(dict.fromkeys(named + [SUPPLIED] * bool(settings.adversarial)))
        attacks = single + (POOLED,) * (POOLED in settings.attacks)
        images, validating = open_images(settings, store), settings.sampler != "grid"
        top_labels = choose_classes(settings.classes, images.classes, settings.seed)
        if settings.selection == "separate" and len(set(top_labels.values())) < 2:
            raise InputError(
                "--selection separate selects against classes, so it needs two or more"
            )
        automatic = settings.framing == "auto" and bool(settings.adversarial)
        checkpoints = Checkpoints.load(
            settings, images, store, as_damagenet=automatic or settings.framing == "damagenet"
        )
        models = list(checkpoints.models.values())
        latent = latent_for_detection(models[-1].subject)
        if set(single) - {SUPPLIED}:
            models[-1].subject.require_gradients()
        read = read_splits(images, top_labels, settings, store)
        splits = Splits(*(_relabelled(read.of(side), top_labels) for side in (False, True)))
        _check_counts(splits.of(validating), "validation" if validating else "test")
        split_digests = {side: digest_sources(splits.of(side)) for side in (False, True)}
        digests = digests_of(models) | {"data": split_digests[False]} | settings.attack_digests
        notes, supplied = [models[0].describe(), *images.notes], {}
        if settings.adversarial:
            originals = [source.picture for source in splits.tested]
            supplied = find_twins(Path(settings.adversarial).expanduser(), originals, store)
            digests["adversarial"] = digest({k: twin.digest for k, twin in supplied.items()})
            notes.append(f"{len(supplied)} of {len(originals)} images have a supplied twin.")
        return cls(
            store=store,
            title=f"{','.join(attacks)} eps={brief(settings.epsilons)} k={brief(settings.k)}",
            axes={
                "attack": Axis(
                    "attacks", attacks, choices=(*ATTACK_NAMES, *settings.attack_functions)
                ),
                "epsilon": Axis("epsilons", settings.epsilons),
                **checkpoints.axes,
            },
            digests=digests,
            metrics=[*DETECTION_METRICS, "grey_levels"],
            notes=notes,
            validating=validating,
            settings=settings,
            checkpoints=checkpoints,
            latent=latent,
            splits=splits,
            split_digests=split_digests,
            single=single,
            supplied=supplied,
        )

    @property
    def _options(self) -> DetectionOptions:
        settings = self.settings
        return DetectionOptions(
            settings.pairs, settings.negatives, settings.selection, settings.seed
        )

    def _members(self, point: Point) -> list[str]:
        return sorted(self.single) if point["attack"] == POOLED else [point["attack"]]

    def canonical(self, point: Point) -> Point:
        """An epsilon counts only for attacks that take one, and a search's in whole grey levels."""
        kinds = [self.settings.kind_of(name) for name in self._members(point) if name != SUPPLIED]
        if not any(kind.has_epsilon for kind in kinds):
            return {name: value for name, value in point.items() if name != "epsilon"}
        if isinstance(self.settings.epsilons, Span):
            low, high = map(grey_levels, self.settings.epsilons)
            return point | {"epsilon": min(max(round(point["epsilon"] * 255), low), high) / 255}
        return point

    def _variants(self, point: Point) -> dict[str, Variant]:
        epsilon = grey_levels(point.get("epsilon", 0)) / 255
        return {
            name: Variant(supplied=self.supplied)
            if name == SUPPLIED
            else Variant(self.settings.attack(name, epsilon))
            for name in self._members(point)
        }

    def _layer(self, point: Point, *, test_only: bool = False) -> DetectionLayer:
        sources = [s for s in self.splits.of(self.validating) if s.is_test or not test_only]
        pipeline, tap = (
            self.checkpoints.model(point).pipeline,
            self.checkpoints.taps[point["layer"]],
        )
        return DetectionLayer(pipeline, tap, self.latent, sources, self._options)

    def key(self, point: Point) -> str:
        """The model, the layer, the images, the attacks, and how the detector is fitted."""
        model = self.checkpoints.model(point)
        return make_key(
            "detect",
            **model.parts(),
            **self.checkpoints.taps[point["layer"]].parts(),
            # A saved detector finds its model again by these.
            source=[model.spec.name, model.spec.weights],
            images=self.split_digests[self.validating],
            attacks=[
                variant.attack.parts() if variant.attack else self.digests["adversarial"]
                for variant in self._variants(point).values()
            ],
            options=asdict(self._options),
            point=point,
        )

    def plan(self, points: list[Point]) -> list[Stage]:
        """A pass for each model and attack, then one fit for all of a trial's values of k."""
        # Finished points need their bits too, to be tested on each other's attacks.
        needed: dict[str, dict[str, list[Variant]]] = defaultdict(lambda: defaultdict(list))
        fits: dict[tuple, ScoreEachK] = {}
        for point in points:
            variants = self._variants(point)
            for name, variant in variants.items():
                needed[point.get("weights", "")][name] += variant.with_noise_twin()
            if not self.is_done(point):
                shared = tuple(value for name, value in point.items() if name != "k")
                if shared not in fits:
                    fit = partial(self._layer(point).fit, list(variants.values()))
                    fits[shared] = ScoreEachK(fit, {})
                fits[shared].keys[point["k"]] = self.key(point)
        pictures = [source.picture for source in self.splits.of(self.validating)]
        wanted: list[Quantity] = [*self.checkpoints.taps.values(), self.latent, VERDICT]
        stages = []
        for weights, attacks in needed.items():
            fill = partial(
                filling, pipeline=self.checkpoints.models[weights].pipeline, wanted=wanted
            )
            stages.append(fill("clean", pictures=pictures))
            for name, each in attacks.items():
                size = 64 if name == SUPPLIED else self.settings.kind_of(name).images_per_job
                distinct = list(dict.fromkeys(each))
                stages.append(fill(name, pictures=pictures, variants=distinct, images_per_job=size))
        return [*stages, Stage("fitting", "trials", list(fits.values()))]

    def record(self, point: Point) -> Record:
        """The detector's record, with what it needs to be loaded again."""
        record, tap = super().record(point), self.checkpoints.taps[point["layer"]]
        record.params["layer_name"] = tap.name
        record.notes += self.checkpoints.notes(point)
        if "epsilon" in point:
            record.metrics["grey_levels"] = grey_levels(point["epsilon"])
        if record.group("detector"):
            record.tables["detector"] = [self.checkpoints.model(point).as_detector_row(tap)]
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
            detection = layer.detection()
            for tested in {_condition(trial): trial for trial in group}.values():
                attacks = layer.twins(list(self._variants(tested.params).values()))
                samples = detection.samples(attacks, test=True, noise=False)
                rows += [_transfer(trained, tested, samples) for trained in group]
        tags = {"bitexp.leaking": "true"} if self.settings.selection == "separate" else {}
        return Record(tables={"transfer": rows}, tags=tags)

    def trial_name(self, point: Point) -> str:
        """The attack's name comes first, and needs no label."""
        return super().trial_name(point).replace("attack=", "", 1)


def _relabelled(sources: list[Source], labels: dict[str, str]) -> list[Source]:
    return [replace(s, picture=in_eight_bits(s.picture), label=labels[s.label]) for s in sources]


def _check_counts(sources: list[Source], held_out: str) -> None:
    held = sum(source.is_test for source in sources)
    if min(held, len(sources) - held) < FEWEST_PAIRS:
        raise InputError(
            f"there are {len(sources) - held} training and {held} {held_out} images; detection "
            f"needs {FEWEST_PAIRS} of each"
        )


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
