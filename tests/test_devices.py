"""What a CPU can check of devices and memory, and under the marker ``cuda``, the rest."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import running
from torch import nn

import bitexp
from bitexp import devices
from bitexp.errors import InputError
from bitexp.models import batches
from bitexp.models.stack import masks
from bitexp.models.stack.rules import mask_draw
from bitexp.models.subject import Subject
from bitexp.stability.flips import read_stability

WORDS = st.integers(0, 2**32 - 1) | st.sampled_from([0, 2**31 - 1, 2**31, 2**32 - 1])


@pytest.fixture
def two_gpus(monkeypatch):
    """torch counts two GPUs, which on a machine without any do not work."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    yield
    devices._fault_of.cache_clear()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU works")
@pytest.mark.usefixtures("two_gpus")
def test_a_gpu_that_is_counted_but_does_not_work_is_not_used():
    with pytest.warns(UserWarning, match="cuda:0 does not work, so the CPU is used"):
        assert devices.choose_device("auto") == "cpu"
    with pytest.raises(InputError, match="cuda:1 does not work"):
        devices.choose_device("cuda:1")


WORKER = """
import sys, torch
from bitexp import devices
torch.cuda.device_count, devices._fault_of = lambda: 2, lambda index: None
devices.WORKER_SEAT.take()
devices.WORKER_SEAT.take()
print(*map(devices.choose_device, ["auto", "cuda", "cuda:0"]), flush=True)
sys.stdin.read()
"""


def test_workers_of_one_machine_take_a_gpu_each(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command, pipes = (
        [sys.executable, "-c", WORKER],
        dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
    )
    with running(command, **pipes) as first, running(command, **pipes) as second:
        lines = sorted(worker.stdout.readline().split() for worker in (first, second))
    assert lines == [["cuda:0", "cuda:0", "cuda:0"], ["cuda:1", "cuda:1", "cuda:0"]]
    # Their locks went with them.
    seat = devices._Seat()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(seat.take).result()
    assert seat.number == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@given(keys=st.lists(WORDS, min_size=6, max_size=6), thresholds=st.tuples(WORDS, WORDS))
def test_the_dense_masks_are_the_kernels(device, keys, thresholds):
    keys, least = np.array(keys, np.uint32).reshape(2, 3), torch.tensor(thresholds)
    expected = mask_draw(torch.arange(50), torch.tensor(keys.astype(np.int64))[..., None])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(masks, "_TILE_VALUES", 200)
        found = masks.kept_units(torch.tensor(keys.view(np.int32), device=device), least, 50)
    assert torch.equal(found.cpu(), expected >= least[:, None, None])


class Greedy(nn.Module):
    """Asks for more memory than any machine has when it is given too many images."""

    def __init__(self, network, most):
        super().__init__()
        self.network, self.most, self.seen = network, most, set()

    def forward(self, images):
        self.seen.add(len(images))
        if len(images) > self.most:
            torch.empty(2**58, device=images.device)
        return self.network(images)


def test_a_batch_that_does_not_fit_is_halved_and_the_results_are_the_same(cnn, pixels, digits):
    options = {"epsilons": [0, 0.1], "features": "stability", "class_pairs": 1, "k": 20}
    options |= {"threshold": "paper", "negatives": "clean", "measures": "robustness,fiedler"}
    tight, roomy = (
        bitexp.analyse_model(Greedy(cnn, most), pixels[:200], digits[1][:200], **options)
        for most in (30, 1000)
    )
    assert tight.metrics == pytest.approx(roomy.metrics) and "pgd_robustness" in tight.metrics


def test_stability_is_read_in_smaller_batches_too(cnn, pixels):
    levels = (pixels[:20] * 255).round().byte()
    tight, roomy = (Subject(Greedy(cnn, most), pixels[:3]) for most in (7, 100))
    (first, _), (second, _) = (read_stability(s, levels, s.taps) for s in (tight, roomy))
    assert tight.batch_size == 5
    np.testing.assert_allclose(first["bits_flips"], second["bits_flips"], atol=1e-6)


def test_an_image_that_never_fits_is_refused(cnn, pixels):
    model = Greedy(cnn, 3)
    subject = Subject(model, pixels[:3], fold=False)
    model.most = 0
    with pytest.raises(InputError, match="one image needs more memory than cpu has free"):
        subject.logits(pixels[:9])


def test_the_batch_follows_the_free_memory_and_the_setting(cnn, pixels, monkeypatch):
    roomy = Subject(cnn, pixels[:3]).batch_size
    monkeypatch.setattr(batches, "free_memory", lambda device: 4 * 2**20)
    # The network makes about 40 kB of values for an image.
    assert 30 < Subject(cnn, pixels[:3]).batch_size < 70 < roomy
    model = Greedy(cnn, 1000)
    bitexp.extract_bits(model, pixels[:14], images_at_once=7)
    assert max(model.seen) == 7


@pytest.mark.cuda
def test_an_analysis_on_a_gpu_agrees_with_the_cpus(cnn, pixels, digits):
    data = pixels[3000:3600], digits[1][3000:3600]
    before = torch.cuda.get_rng_state()
    options = {"attacks": "fgsm,pgd,apgd,ddn,cw", "features": "stability", "cw_steps": 10}
    on_gpu, on_cpu = (
        bitexp.analyse_model(model, *data, **options).metrics
        for model in (Greedy(copy.deepcopy(cnn).cuda(), 100), cnn)
    )
    names = ("accuracy", "robustness", "apgd_robustness", "fiedler_accuracy", "smearing", "h_c")
    assert [on_gpu[name] for name in names] == pytest.approx([on_cpu[n] for n in names], abs=0.02)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.cuda
@pytest.mark.usefixtures("client", "unrendered")
def test_sweeps_on_a_gpu_agree_with_the_cpus(quick, small_model, photos, tmp_path):
    last, before = f"cuda:{torch.cuda.device_count() - 1}", torch.cuda.current_device()
    images = small_model | {"data": photos, "layers": "last", "k": 20}
    for sweep, settings, metric in (
        (bitexp.dropout_sweep, quick, "robustness"),
        (bitexp.fiedler_sweep, images | {"groups": "tench,goldfish"}, "fiedler_accuracy"),
        (bitexp.detect_sweep, images | {"attacks": "fgsm", "epsilons": 0.2}, "svm_auroc"),
    ):
        on_gpu, on_cpu = (
            sweep(**settings, device=device, cache=tmp_path / device[:3]).table[metric]
            for device in (last, "cpu")
        )
        np.testing.assert_allclose(on_gpu, on_cpu, atol=0.03)
    assert torch.cuda.current_device() == before
