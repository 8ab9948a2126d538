"""Prints how well each partition recovers random classes from a network's last layer.

The folder holds train/CLASS/ and one or both of val/CLASS/ and test/CLASS/. Bits are selected on
the training images, and the others are partitioned.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import SpectralClustering
from sklearn.metrics import confusion_matrix

import bitexp
from benchmarks.photographs import RESNET_50, image_files, load, network_and_transform

GROUPS = (2, 4, 8, 16, 32)
TRAINING_IMAGES, TEST_IMAGES = 30, 20


def normalised(bits, groups):
    return bitexp.fiedler_partition(bits, groups).labels


def unnormalised(bits, groups):
    return bitexp.fiedler_partition(bits, groups, laplacian="unnormalised").labels


def spectral_clustering(bits, groups):
    clustering = SpectralClustering(groups, affinity="precomputed", random_state=0)
    return clustering.fit_predict(1 - bitexp.hamming_rdm(bits))


METHODS = {
    "bitexp, normalised": normalised,
    "bitexp, unnormalised": unnormalised,
    "scikit-learn's `SpectralClustering`": spectral_clustering,
}


def class_files(folder, name):
    """One class's training photographs and its test photographs."""
    held_out = image_files(folder / "val" / name) + image_files(folder / "test" / name)
    return image_files(folder / "train" / name)[:TRAINING_IMAGES], held_out[:TEST_IMAGES]


def extract(model, files):
    """For each class, the last layer's bits of its training images and of its test images."""
    network, transform = network_and_transform(model)
    classes = []
    for train, test in files:
        (bits,) = bitexp.extract_bits(network, load(train + test, transform), "last").values()
        classes.append((bits[: len(train)], bits[len(train) :]))
    return classes


def labelled(parts):
    """Several classes' bits as one set, and each image's class."""
    labels = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    return bitexp.Bits.concatenate(parts), labels


def matched_accuracy(labels, clusters):
    table = confusion_matrix(labels, clusters)
    return table[linear_sum_assignment(table, maximize=True)].sum() / len(labels)


def mean_accuracies(classes, groups, k, draws, rng):
    """Each method's mean accuracy over the same random draws of classes."""
    accuracies = []
    for _ in range(draws):
        drawn = [classes[index] for index in rng.choice(len(classes), groups, replace=False)]
        (train, train_labels), (test, labels) = map(labelled, zip(*drawn, strict=True))
        chosen = test.take(bitexp.select_bits(train, train_labels, min(k, train.size)))
        accuracies.append(
            [matched_accuracy(labels, method(chosen, groups)) for method in METHODS.values()]
        )
    return np.mean(accuracies, axis=0)


def print_table(classes, k, draws, rng):
    counts = [groups for groups in GROUPS if groups <= len(classes)]
    columns = [mean_accuracies(classes, groups, k, draws, rng) for groups in counts]
    print("| Groups |", " | ".join(map(str, counts)), "|")
    print("|---|" + "--:|" * len(counts))
    for name, row in zip(METHODS, np.transpose(columns), strict=True):
        print(f"| {name} |", " | ".join(f"{accuracy:.3f}" for accuracy in row), "|")


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.partition_quality", description=__doc__
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=RESNET_50, help="a timm name [%(default)s]")
    parser.add_argument("--classes", type=int, default=48, help="to draw from [%(default)s]")
    parser.add_argument("--draws", type=int, default=30, help="for each column [%(default)s]")
    parser.add_argument("--k", type=int, default=1000, help="bits to select [%(default)s]")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    names = sorted(path.name for path in options.folder.glob("train/*/"))
    files = [class_files(options.folder, name) for name in rng.permutation(names)]
    usable = [(train, test) for train, test in files if train and test][: options.classes]
    if len(usable) < 2:
        parser.error("two classes need images both in train/ and in val/ or test/")
    print_table(extract(options.model, usable), options.k, options.draws, rng)


if __name__ == "__main__":
    main()
