"""The detection sweep: a trial is a kind of features and an attack, or a pool of attacks."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Self

from bitexp.attacks.base import grey_levels
from bitexp.data.labelled import AnyPicture, digest_sources
from bitexp.detection.design import FEWEST_PAIRS, DetectionOptions
from bitexp.detection.methods import FEATURES
from bitexp.detection.results import DETECTION_METRICS
from bitexp.detection.samples import Kind
from bitexp.experiments.base import Axis, Experiment, Stage
from bitexp.experiments.detect_inputs import DetectInputs
from bitexp.experiments.detect_jobs import AttackAdaptively, transfer_rows
from bitexp.experiments.image_jobs import ScoreEachK, filling
from bitexp.experiments.studied_models import digests_of
from bitexp.measures.adaptive import ADAPTIVE_METRICS
from bitexp.measures.detection import DetectionTask
from bitexp.pipeline.variants import Variant
from bitexp.records import Point, Record
from bitexp.settings.attacks import ATTACK_NAMES, PAPER_ATTACKS, POOLED, SUPPLIED
from bitexp.settings.images import DetectSettings
from bitexp.settings.values import Span, brief
from bitexp.store import Store, digest, make_key

_IMAGES_PER_JOB = 64


@dataclass(frozen=True, kw_only=True)
class Detect(Experiment):
    """``single`` names the attacks that are not the pool."""

    kind = "detect"

    settings: DetectSettings
    inputs: DetectInputs
    single: tuple[str, ...]
    split_digests: dict[bool, str]

    @classmethod
    def build(cls, settings: DetectSettings, store: Store) -> Self:
        """Checks the attacks, loads the models, and reads every image."""
        for epsilon in settings.epsilons:
            grey_levels(epsilon)
        named = [name for name in settings.attack_names if name != POOLED] or list(PAPER_ATTACKS)
        single = tuple(dict.fromkeys(named + [SUPPLIED] * bool(settings.adversarial)))
        attacks = single + (POOLED,) * (POOLED in settings.attacks)
        inputs = DetectInputs.read(settings, store, needs_gradients=single != (SUPPLIED,))
        split_digests = {side: digest_sources(inputs.splits.of(side)) for side in (False, True)}
        digests = digests_of(list(inputs.checkpoints.models.values()))
        digests |= {"data": split_digests[False]} | settings.attack_digests | inputs.digests
        choices = (*ATTACK_NAMES, *settings.attack_functions)
        experiment = cls(
            store=store,
            title=f"{','.join(attacks)} eps={brief(settings.epsilons)} {','.join(inputs.features)}",
            axes={
                "features": Axis("features", inputs.features, choices=tuple(FEATURES)),
                "attack": Axis(
                    "attacks", (POOLED,) if settings.one_detector else attacks, choices=choices
                ),
                "epsilon": Axis("epsilons", settings.epsilons),
                **inputs.checkpoints.axes,
            },
            digests=digests,
            metrics=[*DETECTION_METRICS, *ADAPTIVE_METRICS * settings.adaptive, "grey_levels"],
            notes=inputs.notes,
            validating=settings.sampler != "grid",
            settings=settings,
            inputs=inputs,
            single=single,
            split_digests=split_digests,
        )
        # A rate that the images cannot support is refused here.
        first = {name: axis.values[0] for name, axis in experiment.axes.items()}
        for features in inputs.features:
            experiment._task(experiment.canonical(first | {"features": features})).design.needs()
        return experiment

    def _members(self, point: Point) -> list[str]:
        return sorted(self.single) if point["attack"] == POOLED else [point["attack"]]

    def _has_epsilon(self, attack: str) -> bool:
        return attack != SUPPLIED and self.settings.kind_of(attack).has_epsilon

    def canonical(self, point: Point) -> Point:
        """Only selected bits have a layer and a k, and only some attacks an epsilon."""
        unused = set() if point["features"] == "selected" else {"layer", "k"}
        if self.settings.one_detector or not any(map(self._has_epsilon, self._members(point))):
            unused.add("epsilon")
        elif isinstance(self.settings.epsilons, Span):
            low, high = map(grey_levels, self.settings.epsilons)
            point = point | {"epsilon": min(max(round(point["epsilon"] * 255), low), high) / 255}
        return {name: value for name, value in point.items() if name not in unused}

    def _variants(self, attacks: Iterable[str], epsilons: Iterable[float]) -> dict[str, Variant]:
        """By the attack's name, with its grey levels if it has a budget."""
        variants = {}
        for name in attacks:
            if name == SUPPLIED:
                variants[name] = Variant(supplied=self.inputs.supplied)
            elif self._has_epsilon(name):
                for levels in map(grey_levels, epsilons):
                    attack = self.settings.attack(name, levels / 255)
                    variants[f"{name} {levels}/255"] = Variant(attack)
            else:
                variants[name] = Variant(self.settings.attack(name, 0))
        return variants

    def _stands_in_for_supplied(self, point: Point) -> list[str]:
        """The attacks to fit on, if the supplied images cover only the test side."""
        training = [s for s in self.inputs.splits.of(self.validating) if not s.is_test]
        covered = sum(source.picture.digest in self.inputs.supplied for source in training)
        is_alone = point["attack"] == SUPPLIED and covered < FEWEST_PAIRS
        return [name for name in self.single if name != SUPPLIED] if is_alone else []

    def _task(self, point: Point) -> DetectionTask:
        settings, inputs, features = self.settings, self.inputs, point["features"]
        epsilons = [point["epsilon"]] if "epsilon" in point else settings.epsilons
        options = DetectionOptions(
            features=features,
            pairs=settings.pairs,
            negatives=settings.negatives,
            selection=settings.selection,
            false_positive_rate=settings.rate_for(features),
            leaves_out=settings.one_detector,
            seed=settings.seed,
        )
        return DetectionTask(
            inputs.checkpoints.model(point).pipeline,
            inputs.readable,
            inputs.checkpoints.taps.get(point.get("layer", 0)),
            inputs.splits.of(self.validating),
            self._variants(self._members(point), epsilons),
            options,
            self._variants(self._stands_in_for_supplied(point), epsilons),
            inputs.calibration if options.false_positive_rate else (),
        )

    def _fitted_key(self, point: Point) -> str:
        model, task = self.inputs.checkpoints.model(point), self._task(point)
        return make_key(
            "detect",
            **model.parts(),
            # A saved detector finds its model again by these.
            source=[model.spec.name, model.spec.weights],
            features=[quantity.parts() for quantity in task.quantities],
            images=self.split_digests[self.validating],
            other_images=self.inputs.digests
            if task.calibration or SUPPLIED in task.attacks
            else None,
            attacks=[
                {name: variant.parts(0) for name, variant in each.items()}
                for each in (task.attacks, task.trained_on)
            ],
            options=asdict(task.options),
            point=point,
        )

    def _adaptive(self, point: Point) -> dict[str, float]:
        """The settings of the attack that knows the detector."""
        settings = self.settings
        epsilon = grey_levels(point.get("epsilon", max(settings.epsilons))) / 255
        return {
            "epsilon": epsilon,
            "steps": settings.adaptive_steps,
            "images": settings.adaptive_images,
        }

    def key(self, point: Point) -> str:
        """The model, the images, the attacks, and how the detector is fitted and challenged."""
        if not self.settings.adaptive:
            return self._fitted_key(point)
        return make_key("adaptive", detector=self._fitted_key(point), **self._adaptive(point))

    def is_done(self, point: Point) -> bool:
        """Whether the detector is fitted and, if that was asked for, attacked."""
        return self._fitted_key(point) in self.store and self.key(point) in self.store

    def plan(self, points: list[Point]) -> list[Stage]:
        """Passes over the images, then one fit for all of a trial's values of k."""
        tasks: dict[tuple, DetectionTask] = {}
        fits: dict[tuple, ScoreEachK] = {}
        challenges = []
        for point in points:
            shared = tuple((name, value) for name, value in point.items() if name != "k")
            task = tasks.setdefault(shared, self._task(point))
            if (fitted := self._fitted_key(point)) not in self.store:
                fits.setdefault(shared, ScoreEachK(task.fit, {})).keys[point.get("k", 0)] = fitted
            if self.settings.adaptive and (key := self.key(point)) not in self.store:
                challenges.append(AttackAdaptively(task, fitted, key, **self._adaptive(point)))  # type: ignore[arg-type]
        # Finished points need their features too, to be tested on each other's attacks.
        by_model = defaultdict(list)
        for shared, task in tasks.items():
            by_model[dict(shared).get("weights")].append(task)
        return [
            *(stage for own in by_model.values() for stage in self._passes(own)),
            Stage("fitting", "trials", list(fits.values())),
            Stage("adaptive attack", "images", challenges),
        ]

    def _passes(self, tasks: list[DetectionTask]) -> list[Stage]:
        """One stage for the variants of an attack that the same images need."""
        needed: dict[tuple[str, Variant], dict[str, AnyPicture]] = defaultdict(dict)
        for task in tasks:
            for version, variant, pictures in task.needs():
                title = version.kind.name.lower()
                title = version.name.split()[0] if version.kind == Kind.ATTACKED else title
                needed[title, variant] |= {picture.digest: picture for picture in pictures}
        groups: dict[tuple[str, str], tuple[list[Variant], list[AnyPicture]]] = {}
        for (title, variant), by_digest in needed.items():
            entry = groups.setdefault(
                (title, digest(sorted(by_digest))), ([], [*by_digest.values()])
            )
            entry[0].append(variant)
        wanted = list(dict.fromkeys(each for task in tasks for each in task.quantities))
        attacks = {n: self.settings.kind_of(n).images_per_job for n in self.single if n != SUPPLIED}
        # Noise twins are made from attacked images, so they come last.
        return [
            filling(
                title,
                tasks[0].pipeline,
                pictures,
                wanted,
                variants=variants,
                images_per_job=attacks.get(title, _IMAGES_PER_JOB),
            )
            for (title, _), (variants, pictures) in sorted(
                groups.items(), key=lambda group: group[0][0] == "noise"
            )
        ]

    def record(self, point: Point) -> Record:
        """The detector's record, with what it needs to be loaded again."""
        record, task = self.store.get_record(self._fitted_key(point)), self._task(point)
        if self.settings.adaptive:
            record.absorb(super().record(point))
        if task.tap:
            record.params["layer_name"] = task.tap.name
            record.notes += self.inputs.checkpoints.notes(point)
        if task.trained_on:
            names = ", ".join(task.trained_on)
            record.notes.append(f"The supplied images cover only the test side; it learnt {names}.")
        if "epsilon" in point:
            record.metrics["grey_levels"] = grey_levels(point["epsilon"])
        if record.group("detector"):
            taps = [task.tap] if task.tap else task.readable.gates
            row = self.inputs.checkpoints.model(point).as_detector_row(taps, task.options)
            record.tables["detector"] = [row]
        return record

    def summary(self, trials: list[Record]) -> Record:
        """Each detector on the test images of every attack that one like it was fitted for."""
        peers = defaultdict(list)
        for trial in trials if self.settings.sampler == "grid" else ():
            if trial.group("detector"):
                peers[tuple(map(trial.params.get, ("weights", "features", "layer")))].append(trial)
        rows = [row for group in peers.values() for row in transfer_rows(group, self._task)]
        tags = {"bitexp.leaking": "true"} if any("bitexp.leaking" in t.tags for t in trials) else {}
        return Record(tables={"transfer": rows}, tags=tags)

    def trial_name(self, point: Point) -> str:
        """The attack's name needs no label, and a layer and a k imply selected bits."""
        name = super().trial_name(point).replace("features=selected ", "")
        return name.replace("features=", "", 1).replace("attack=", "", 1)
