"""Choosing where work runs."""

import re

import torch

from bitexp.errors import InputError


def choose_device(wanted: str) -> str:
    """The device that ``auto``, ``cpu``, ``cuda`` or ``cuda:N`` means on this machine."""
    gpus = torch.cuda.device_count()
    if wanted == "auto":
        return "cuda" if gpus else "cpu"
    match = re.fullmatch(r"cuda(?::(\d+))?", wanted)
    if wanted != "cpu" and not (match and int(match[1] or 0) < gpus):
        choices = ", ".join(["auto", "cpu", *(f"cuda:{index}" for index in range(gpus))])
        raise InputError(f"there is no device {wanted!r} here; choices: {choices}")
    return wanted
