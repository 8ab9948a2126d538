"""Prints a network's accuracy under the strong attack beside that under AutoAttack's APGD.

It needs `pip install --no-deps torchattacks`, whose pins would downgrade other packages.
"""

import argparse
import tempfile

import mlflow
import torch
import torchattacks
from safetensors.torch import load_file

import bitexp
from bitexp.data.digits import DigitSource
from bitexp.experiments.user_code import NamedFunction
from bitexp.models.stack.network import as_module
from bitexp.settings.recipes import bundled_recipes
from bitexp.store import Store
from bitexp.tracking.logged_records import read_sweep


def networks_of(run_id):
    """The first network of each trial: its run and its weights."""
    client = mlflow.MlflowClient()
    for trial in read_sweep(client, run_id).children:
        network = trial.children[0]
        with tempfile.TemporaryDirectory() as folder:
            file = client.download_artifacts(network.run_id, "weights.safetensors", folder)
            yield network, load_file(file)


def compare(name, network, model, source, epsilons, count):
    data = DigitSource.find(source, Store.at().downloads, "").load()
    images = torch.from_numpy(data.test_images[:count]).view(-1, 1, 28, 28) / 255
    labels, cells = torch.from_numpy(data.test_labels[:count]), []
    for epsilon in epsilons:
        attack, right = torchattacks.APGD(model.eval(), eps=epsilon, steps=100), 0
        for batch, truth in zip(images.split(500), labels.split(500), strict=True):
            right += int((model(attack(batch, truth)).argmax(dim=1) == truth).sum())
        ours = network.metrics[f"strong_accuracy_{epsilon}"]
        cells.append(f"{epsilon}: {100 * ours:.1f} / {100 * right / count:.1f}")
    print(f"| {name} | {', '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", default="mnist")
    parser.add_argument("--fashion", default="fashion-mnist")
    options, common = parser.parse_args(), {"replicates": 1, "quiet": True}
    sweep = bitexp.dropout_sweep(
        config="adversarial", data=options.mnist, adversarial_epsilons=[0, 0.1], **common
    )
    for network, weights in networks_of(sweep.run_id):
        model = torch.nn.Sequential(torch.nn.Flatten(), *as_module(weights, "tanh"))
        compare(network.name, network, model, options.mnist, (0.05, 0.1, 0.2), 10_000)
    sweep = bitexp.training_sweep(
        config="smearing", data=options.fashion, axes={"adversarial_epsilon": [0, 0.05]}, **common
    )
    file = bundled_recipes()["train/smearing"].with_name("small_cnn.py")
    for network, weights in networks_of(sweep.run_id):
        model = NamedFunction.find(f"{file}:SmallCnn").call().requires_grad_(False)
        model.load_state_dict(weights)
        compare(network.name, network, model, options.fashion, (0.05,), 10_000)


if __name__ == "__main__":
    main()
