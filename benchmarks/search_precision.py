"""Prints accuracy under PGD and APGD when bfloat16 guides the search, beside float32's."""

import argparse

import torch
from torch import nn

import bitexp
from benchmarks.networks import photographs, plain_model
from bitexp.data.digits import DigitSource
from bitexp.settings.images import DEFAULT_MODEL
from bitexp.store import Store


def enlarged(levels):
    """Images large enough for bitexp to search in bfloat16."""
    small = torch.from_numpy(levels).view(-1, 1, 28, 28) / 255
    return nn.functional.interpolate(small, 64, mode="bilinear").expand(-1, 3, -1, -1)


def trained(data, epsilon):
    """A CNN after one pass over 30,000 images, attacked by FGSM if there is a budget."""
    torch.manual_seed(0)
    layers = []
    for geometry in ((3, 16, 4, 4, 0), (16, 32, 3, 2, 1), (32, 32, 3, 1, 1), (32, 64, 3, 2, 1)):
        layers += [nn.Conv2d(*geometry), nn.BatchNorm2d(geometry[1]), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10))
    adam = torch.optim.Adam(model.parameters(), 0.002)
    for rows in torch.randperm(30_000).split(100):
        images, labels = (
            enlarged(data.train_images[rows]),
            torch.from_numpy(data.train_labels[rows]),
        )
        if epsilon:
            start = torch.empty(images.shape).uniform_(-epsilon, epsilon).requires_grad_()
            loss = nn.functional.cross_entropy(model(images + start), labels)
            shift = start.detach() + 1.25 * epsilon * torch.autograd.grad(loss, start)[0].sign()
            images = (images + shift.clamp(-epsilon, epsilon)).clamp(0, 1)
        adam.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        adam.step()
    return model.eval()


def compare(name, model, images, labels, levels, attacks):
    for attack in attacks:
        options = {
            "measures": "robustness",
            "attacks": attack,
            "epsilons": [n / 255 for n in levels],
        }
        fast, exact = (
            bitexp.analyse_model(model, images, labels, search_precision=precision, **options)
            for precision in ("auto", "float32")
        )
        curves = (100 * record.arrays[f"{attack}_curve"] for record in (fast, exact))
        cells = (f"{n}: {a:.1f} / {b:.1f}" for n, a, b in zip(levels, *curves, strict=True))
        print(f"| {name} | {attack.upper()} | {len(images):,} | {', '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", default="fashion-mnist")
    parser.add_argument("--photos", default="imagenette")
    options = parser.parse_args()
    data = DigitSource.find(options.fashion, Store.at().downloads, "").load()
    test = enlarged(data.test_images[:1000]), data.test_labels[:1000]
    for name, epsilon in (("CNN", 0), ("CNN, adversarially trained", 16 / 255)):
        compare(name, trained(data, epsilon), *test, (2, 4, 16), ("pgd", "apgd"))
    model, images = plain_model(DEFAULT_MODEL), photographs(options.photos, 200) / 255
    with torch.no_grad():
        labels = torch.cat([model(batch).argmax(dim=1) for batch in images.split(4)])
    compare("ResNet-50", model, images, labels, (2,), ("pgd",))


if __name__ == "__main__":
    main()
