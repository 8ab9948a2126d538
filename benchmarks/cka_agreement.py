"""Prints how closely CKA of bits follows CKA of the activations, over two networks' layers."""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr

import bitexp
from benchmarks.float_cka import alignments, float_gram
from benchmarks.photographs import RESNET_50, image_files, load, network_and_transform


def activations(network, images):
    """``[image, unit]`` outputs of a timm ResNet's stem and of each of its blocks."""
    stages = (network.layer1, network.layer2, network.layer3, network.layer4)
    values = network.act1(network.bn1(network.conv1(images)))
    yield values.flatten(1)
    values = network.maxpool(values)
    for stage in stages:
        for block in stage:
            values = block(values)
            yield values.flatten(1)


def read_layers(model, paths):
    """Each layer's bits, and the Gram matrix of its activations."""
    network, transform = network_and_transform(model)
    bits, grams = {}, []
    with torch.no_grad():
        for position, values in enumerate(activations(network, load(paths, transform)), 1):
            bits[str(position)] = bitexp.Bits.from_activations(values)
            grams.append(float_gram(values.numpy()))
    return bits, grams


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cka_agreement", description=__doc__)
    parser.add_argument("folder", type=Path, help="photographs, at any depth")
    parser.add_argument(
        "--models", nargs=2, default=[RESNET_50, "resnet18.a1_in1k"], help="two timm ResNets"
    )
    parser.add_argument("--images", type=int, default=200)
    options = parser.parse_args()
    files = image_files(options.folder)
    paths = np.random.default_rng(0).permutation(files)[: options.images]
    if len(paths) < 4:
        parser.error("at least four photographs are needed")
    (bits_a, grams_a), (bits_b, grams_b) = (read_layers(name, paths) for name in options.models)
    print(f"{len(paths)} photographs, {len(bits_a)} x {len(bits_b)} layers\n")
    print("| CKA | Pearson | Spearman | Mean absolute difference | Largest | Mean, bits / floats |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, unbiased in (("Plain", False), ("Unbiased", True)):
        ours = bitexp.layer_similarity(bits_a, bits_b, unbiased=unbiased).to_numpy().ravel()
        theirs = alignments(grams_a, grams_b, unbiased=unbiased).ravel()
        difference = np.abs(ours - theirs)
        print(
            f"| {name} | {np.corrcoef(ours, theirs)[0, 1]:.3f} "
            f"| {spearmanr(ours, theirs).statistic:.3f} | {difference.mean():.3f} "
            f"| {difference.max():.3f} | {ours.mean():.3f} / {theirs.mean():.3f} |"
        )


if __name__ == "__main__":
    main()
