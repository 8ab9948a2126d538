"""Trains the model ``digits-cnn``: python projects/digits_cnn.py WEIGHTS_FILE [MNIST_FOLDER]."""

import sys

import torch
from safetensors.torch import save_file

from bitexp.data.digits import DigitSource
from bitexp.models.digits_cnn import untrained
from bitexp.store import Store

EPOCHS, BATCH = 6, 50


def main(file: str, data: str = "mnist") -> None:
    """Trains on MNIST's test side, which ``mnist-5k`` has no image of."""
    digits = DigitSource.find(data, Store.at().downloads, "").load()
    images = torch.from_numpy(digits.test_images).view(-1, 1, 28, 28) / 255
    labels = torch.from_numpy(digits.test_labels)
    torch.manual_seed(0)
    network = untrained()
    adam = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, 0.01, EPOCHS * len(labels) // BATCH)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(labels)).split(BATCH):
            adam.zero_grad()
            torch.nn.functional.cross_entropy(network(images[rows]), labels[rows]).backward()
            adam.step()
            schedule.step()
    save_file(network.state_dict(), file)


if __name__ == "__main__":
    main(*sys.argv[1:])
