"""Both papers' questions, asked of any PyTorch classifier."""

from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from torch import Tensor, nn

from bitexp.analysis.detection import Detection, DetectionOptions
from bitexp.analysis.groups import Comparison, parse_comparisons
from bitexp.analysis.inputs import prepare
from bitexp.analysis.network import epsilon_metric
from bitexp.analysis.partition import partition_records
from bitexp.analysis.sharing import attempt, hessian_record, informative_units, smearing_record
from bitexp.analysis.views import Twins, View, summarise
from bitexp.attacks.base import grey_levels, matched_noise, run_attack, to_levels
from bitexp.attacks.linf import FGSM
from bitexp.attacks.robustness import fgsm_curve, pgd_accuracy
from bitexp.borrow import batches
from bitexp.data.splits import hold_out
from bitexp.errors import NotApplicableError, unknown
from bitexp.models.calls import trace
from bitexp.models.extraction import capture, extract
from bitexp.models.folding import optimised
from bitexp.models.taps import Latent, Tap, choose_taps, find_latent, find_taps, last_call_in
from bitexp.records import NOT_ENOUGH_DATA, Record, finite
from bitexp.settings.analysis import AnalysisOptions
from bitexp.store import digest_bytes, seed_from

_PARTITION_METRICS = ("fiedler_accuracy", "fiedler_train_accuracy", "fiedler_chance_accuracy")


def analyse_model(model: nn.Module, images: Any, labels: Any, **options: Any) -> Record:
    """Robustness, Fiedler accuracy by layer, attack detection, smearing and H_c in one record.

    The options are those of ``AnalysisOptions``. A measure that does not apply is skipped, with its
    reason in the record's ``notes``. The model is left as it was.
    """
    return Analysis(model, images, labels, AnalysisOptions.parse(options)).run()


class Analysis:
    """The constructor checks all inputs. Selection and fitting see the training side only."""

    def __init__(
        self, model: nn.Module, images: Any, labels: Any, options: AnalysisOptions
    ) -> None:
        self.inputs, self.options = prepare(model, images, labels, options), options
        self.labels, self.pixels = self.inputs.labels, self.inputs.pixels
        # Copies of an image share an identity, and so a side.
        identities = [digest_bytes(image.contiguous().numpy()) for image in self.pixels]
        self.is_test = hold_out(self.labels.tolist(), identities, options.seed)
        self.traced = trace(model, self.inputs.images)
        self.all_taps = find_taps(self.traced)
        if self.all_taps or options.layers != ("all",):
            self.taps()
        self.relay_at, self.comparisons = self._relay_layer(), self._comparisons()
        if "detection" in options.measures:
            self.attack = FGSM(grey_levels(max(options.epsilons)) / 255)

    def run(self) -> Record:
        record = Record(params=self.options.typed())
        for name in self.options.measures:
            attempt(record, name, getattr(self, name))
        return record

    @cached_property
    def model(self) -> nn.Module:
        return optimised(self.inputs.on_pixels, self.pixels)

    def taps(self) -> list[Tap]:
        return choose_taps(self.all_taps, self.options.layers)

    def robustness(self) -> Record:
        epsilons = self.options.epsilons
        fgsm = fgsm_curve(self.model, self.pixels, self.labels, epsilons, "cross_entropy")
        pgd = pgd_accuracy(self.model, self.pixels, self.labels, epsilons, seed=self.options.seed)
        metrics = {
            "robustness": fgsm.accuracies.mean(),
            "pgd_robustness": pgd.mean(),
            "zero_gradient": fgsm.zero_gradient,
        }
        for attack, accuracies in (("fgsm", fgsm.accuracies), ("pgd", pgd)):
            metrics |= {
                epsilon_metric(e, attack): a for e, a in zip(epsilons, accuracies, strict=True)
            }
        arrays = {"epsilons": np.array(epsilons), "fgsm_curve": fgsm.accuracies, "pgd_curve": pgd}
        return Record(metrics=finite(metrics), arrays=arrays)

    def _comparisons(self) -> list[Comparison]:
        names = self.inputs.names
        sides = (set(self.labels[self.is_test == side].tolist()) for side in (False, True))
        present = [names[label] for label in sorted(set.intersection(*sides))]

        def find(name: str) -> str:
            if name not in present:
                raise unknown("class (or one with too few images)", name, present)
            return name

        if self.options.groups is not None:
            return parse_comparisons(self.options.groups, present, find)
        pairs = list(combinations(present, 2))
        chosen = np.random.default_rng(self.options.seed).permutation(len(pairs))[
            : self.options.class_pairs
        ]
        return [tuple((name,) for name in pairs[index]) for index in sorted(chosen)]

    def fiedler(self) -> Record:
        taps, options = self.taps(), self.options
        if not self.comparisons:
            raise NotApplicableError(f"{NOT_ENOUGH_DATA}: two classes need five images each")
        group_maps = [
            {name: g for g, group in enumerate(each) for name in group} for each in self.comparisons
        ]
        groups = np.array([[m.get(name, -1) for name in self.inputs.names] for m in group_maps])[
            :, self.labels
        ]
        used = groups.max(axis=0) >= 0
        layers = extract(self.model, self.pixels[used], taps).bits
        record, rows, is_test = Record(), [], self.is_test[used]
        for tap, bits in zip(taps, layers, strict=True):
            ks = [min(options.k, tap.size)]
            each = [
                partition_records(
                    bits[own >= 0], own[own >= 0], is_test[own >= 0], ks, options.seed
                )[0]
                for own in groups[:, used]
            ]
            means = {
                name: float(np.mean([r.metrics[name] for r in each])) for name in _PARTITION_METRICS
            }
            rows.append({"layer": tap.position, "name": tap.name, "k": ks[0], **means})
            record.metrics |= means | {
                f"fiedler_accuracy_layer_{tap.position}": means["fiedler_accuracy"]
            }
            record.notes += sorted(
                {f"Layer {tap.position}: {note}" for r in each for note in r.notes}
            )
        record.tables["layers"] = rows
        record.tables["comparisons"] = [
            {"groups": " vs ".join(map("+".join, each))} for each in self.comparisons
        ]
        return record

    def detection(self) -> Record:
        tap, seed = self.taps()[-1], self.options.seed

        def view(images: Tensor, clean: Tensor) -> View:
            features = capture(self.model, images, [tap], find_latent(self.traced))
            return View(features.bits[0], **summarise(features, images, clean))

        parts = []
        for span in batches(self.model, self.pixels):
            clean, seeds = (
                to_levels(self.pixels[span]),
                [seed_from(seed, i) for i in range(span.start, span.stop)],
            )
            attacked = run_attack(self.attack, self.model, clean, seeds).images
            parts.append(
                [
                    view(each, clean)
                    for each in (clean, attacked, matched_noise(clean, attacked, seeds))
                ]
            )
        clean_view, attacked_view, noise_view = map(View.concatenate, zip(*parts, strict=True))
        detection = Detection(clean_view, self.labels, self.is_test, DetectionOptions(seed=seed))
        twins = Twins(attacked_view, noise_view, np.ones(len(self.labels), bool))
        (record,) = detection.records([twins], [min(self.options.k, tap.size)])
        record.notes = [f"detection skipped: {note}" for note in record.notes]
        return record

    def _relay_layer(self) -> Latent | None:
        name = self.options.relay_layer
        if name is None:
            return find_latent(self.traced)
        # As for layers, a bare number is a position; a module named by digits takes a leading dot.
        if not name.isdigit() and (call := last_call_in(self.traced, name.lstrip("."))):
            return Latent(name, call.address, is_input=False)
        if self.all_taps and (name.isdigit() or name in ["last", *(t.name for t in self.all_taps)]):
            tap = choose_taps(self.all_taps, [name])[0]
            return Latent(tap.name, tap.address, is_input=False)
        modules = dict.fromkeys(call.module for call in self.traced.calls if call.module)
        raise unknown("relay_layer", name, [f".{m}" if m.isdigit() else m for m in modules])

    def smearing(self) -> Record:
        if self.relay_at is None:
            raise NotApplicableError("no hidden layer was found; name one as relay_layer")
        # Not the folded copy, which has no batch norms and other convolutions.
        features = extract(self.inputs.model, self.inputs.images, [], self.relay_at)
        train, test = ~self.is_test, self.is_test
        if not test.any():
            raise NotApplicableError(NOT_ENOUGH_DATA)
        nodes = informative_units(features.latent[train], self.labels[train], self.options.units)
        hidden, predictions = features.latent[test][:, nodes], features.logits[test].argmax(axis=1)
        record = smearing_record(
            hidden, self.labels[test], predictions, shuffle_seed=self.options.seed
        )
        record.tags["bitexp.relay_layer"] = self.relay_at.name
        record.arrays |= {"relay_units": nodes, "relay_rows": np.flatnonzero(test)}
        return record

    def h_c(self) -> Record:
        return hessian_record(self.inputs.model, self.inputs.images, self.labels, self.options.seed)
