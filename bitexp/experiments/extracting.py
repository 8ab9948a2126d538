"""The job that attacks images and extracts their bits into the cache."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bitexp.analysis.views import summarise
from bitexp.attacks.base import Attack, matched_noise
from bitexp.attacks.linf import FGSM, sign_step
from bitexp.borrow import batches, choose_device
from bitexp.data.pictures import Picture, load_batch
from bitexp.errors import InputError
from bitexp.experiments.base import Progress
from bitexp.experiments.features import Reader, Variant
from bitexp.models.taps import Tap
from bitexp.store import Store, seed_from
from bitexp.threads import prefetched

_ONE_LEVEL = FGSM(1 / 255)


@dataclass(frozen=True)
class Extract:
    """Fills the entries of some images, variants and taps. The tap ``None`` is the latent entry."""

    reader: Reader
    pictures: list[Picture]
    variants: list[Variant]
    taps: list[Tap | None]
    device: str

    @property
    def units(self) -> int:
        return len(self.pictures)

    def run(self, store: Store, progress: Progress) -> None:
        for done, variant in enumerate(self.variants, 1):
            pictures = [p for p in self.pictures if self.reader.lacks(store, p, variant, self.taps)]
            if pictures and variant.attack:
                self._attack(store, pictures, _cached_form(variant.attack))
            if pictures:
                self._extract(store, pictures, variant)
            progress(self.units * done / len(self.variants))

    def _model(self, precision: str) -> nn.Module:
        classifier = self.reader.spec.load()
        if classifier.digest != self.reader.model_digest:
            raise InputError(
                f"the model {self.reader.spec.weights or ''} changed while it was in use"
            )
        return classifier.runnable(choose_device(self.device), precision)

    def _batches(self, model: nn.Module, pictures: list[Picture]) -> list[list[Picture]]:
        framing = self.reader.framing
        shape = torch.empty(
            len(pictures), framing.channels, framing.height, framing.width, device="meta"
        )
        return [pictures[span] for span in batches(model, shape)]

    def _seeds(self, pictures: list[Picture], purpose: str) -> list[int]:
        return [seed_from(self.reader.seed, picture.digest, purpose) for picture in pictures]

    def _attack(self, store: Store, pictures: list[Picture], attack: Attack) -> None:
        from bitexp.models.predictors import Attacker

        model = self._model("float32")
        groups = self._batches(
            model, [p for p in pictures if self.reader.attack_key(p, attack) not in store]
        )
        if not groups:
            return
        loaded = prefetched(
            lambda g: (load_batch(g, self.reader.framing), self._seeds(g, "attack")), groups
        )
        for group, result in zip(groups, Attacker(model, attack).run(loaded), strict=True):
            for picture, pixels, found in zip(group, result.images, result.found, strict=True):
                arrays = {"pixels": pixels.permute(1, 2, 0).numpy()} if found else {}
                store.put(self.reader.attack_key(picture, attack), arrays)

    def _pixels(
        self, store: Store, group: list[Picture], variant: Variant
    ) -> tuple[Tensor, Tensor]:
        """The variant's images and the clean ones. A failed attack changes nothing."""
        images = clean = load_batch(group, self.reader.framing)
        if variant.supplied is not None:
            images = load_batch([variant.supplied[p.digest] for p in group], self.reader.framing)
        if variant.attack:
            images = clean.clone()
            for image, picture in zip(images, group, strict=True):
                arrays, _ = store.get(self.reader.attack_key(picture, _cached_form(variant.attack)))
                if arrays:
                    image.permute(1, 2, 0).copy_(torch.from_numpy(arrays["pixels"]))
        if isinstance(variant.attack, FGSM):
            levels = round(variant.attack.epsilon * 255)
            images = sign_step(clean.short(), images.short() - clean, levels, top=255).to(
                torch.uint8
            )
        if variant.noise:
            images = matched_noise(clean, images, self._seeds(group, "noise"))
        return images, clean

    def _extract(self, store: Store, pictures: list[Picture], variant: Variant) -> None:
        from bitexp.models.predictors import BitExtractor

        model, taps = self._model(self.reader.precision), [tap for tap in self.taps if tap]
        groups, pairs, whole = self._batches(model, pictures), [], None in self.taps

        def images() -> Iterator[Tensor]:
            for pair in prefetched(lambda group: self._pixels(store, group, variant), groups):
                pairs.append(pair)
                yield pair[0]

        results = BitExtractor(model, taps, self.reader.spec.load().latent if whole else None).run(
            images()
        )
        for group, features, pair in zip(groups, results, pairs, strict=True):
            summary = summarise(features, *pair) if whole else {}
            for row, picture in enumerate(group):
                for tap, bits in zip(taps, features.bits, strict=True):
                    store.put(self.reader.key(picture, variant, tap), {"bits": bits.packed[row]})
                if whole:
                    entry = {name: values[row : row + 1] for name, values in summary.items()}
                    store.put(self.reader.key(picture, variant, None), entry)


def _cached_form(attack: Attack) -> Attack:
    """FGSM is cached at one grey level, whose signs serve every epsilon."""
    return _ONE_LEVEL if isinstance(attack, FGSM) else attack
