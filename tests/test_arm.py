"""The training kernel's dropout masks, compiled for ARM and run under qemu."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from llvmlite import binding
from support import ROOT

from bitexp.models.stack.kernel import UNROLL, sparse_entries
from bitexp.models.stack.lanes import LANES
from bitexp.models.stack.rules import mask_draw

ASSEMBLER, LINKER = "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld"
EMULATOR, TRIPLE = "qemu-aarch64", "aarch64-unknown-linux-gnu"
IMAGES, THRESHOLD = 12, int(0.4 * 2**32)
ROOM = IMAGES * 800

pytestmark = [
    pytest.mark.skipif(
        not (shutil.which(LINKER) and shutil.which(EMULATOR)),
        reason="needs the Debian packages qemu-user and binutils-aarch64-linux-gnu",
    ),
    pytest.mark.xdist_group("arm"),
]

# Calls the kernel, writes its three outputs with the system call 64, and exits with the call 93.
START = """
.globl _start
_start:
    ldr x0, =entries; ldr x1, =starts; ldr x2, =order; ldr x3, =keys
    ldr x4, =rows; ldr x5, =values; ldr x6, =bounds; ldr x7, ={images}
    ldr x9, ={threshold}; str x9, [sp, -16]!
    bl "{entry}"
    mov x0, 1; ldr x1, =rows; ldr x2, =8 * {room} + 16 * {images}; mov x8, 64; svc 0
    mov x0, 0; mov x8, 93; svc 0
.data
rows: .zero 4 * {room}
values: .zero 4 * {room}
bounds: .zero 16 * {images}
"""


@pytest.fixture(scope="module")
def kernel_ir(tmp_path_factory):
    """The name of the entry, and the IR."""
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    settings["NUMBA_CACHE_DIR"] = str(tmp_path_factory.mktemp("numba"))
    program = [sys.executable, ROOT / "tests" / "arm_program.py"]
    return subprocess.check_output(program, env=os.environ | settings, text=True).split("\n", 1)


def build_program(kernel_ir, features, inputs):
    """A static program, in the current folder, that runs the kernel on the named arrays."""
    entry, source = kernel_ir
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(TRIPLE)
    machine = target.create_target_machine(features=features, reloc="static", codemodel="small")
    # Reference counting is already lowered for x86. Arrays over plain pointers never reach it.
    module = binding.parse_assembly(source.replace("llvm.x86.atomic", "unreached"))
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    Path("kernel.o").write_bytes(machine.emit_object(module))

    start = START.format(entry=entry, room=ROOM, images=IMAGES, threshold=THRESHOLD)
    for name, array in inputs.items():
        array.tofile(name)
        start += f'.balign 16\n{name}: .incbin "{name}"\n'
    subprocess.run([ASSEMBLER, "-o", "start.o"], input=start, text=True, check=True)
    # What stays unresolved is that and Python's error reporting.
    linking = [LINKER, "--unresolved-symbols=ignore-all", "start.o", "kernel.o", "-o", "program"]
    subprocess.run(linking, check=True)
    return "./program"


@pytest.mark.parametrize(
    ("features", "cpu"),
    [
        pytest.param("+neon", "neoverse-n1", id="neon"),
        pytest.param("+sve", "max,sve256=on", id="sve-as-graviton-3"),
        pytest.param("+sve2", "max,sve128=on", id="sve2-as-graviton-4"),
    ],
)
def test_arm_drops_the_pixels_that_the_hash_names(kernel_ir, digits, features, cpu):
    images, rng = digits[0][:IMAGES].reshape(IMAGES, -1), np.random.default_rng(0)
    order, keys = rng.permutation(IMAGES), rng.integers(2**32, size=IMAGES, dtype=np.uint32)
    entries, starts = sparse_entries(images)
    inputs = {"entries": entries, "starts": starts, "order": order, "keys": keys}

    program = build_program(kernel_ir, features, inputs)
    output = subprocess.check_output([EMULATOR, "-cpu", cpu, program])

    rows = np.frombuffer(output, np.uint32, ROOM)
    values = np.frombuffer(output, np.float32, ROOM, offset=4 * ROOM)
    bounds = np.frombuffer(output, np.int64, offset=8 * ROOM).reshape(2, IMAGES)
    for image, key, (first, last) in zip(images[order], keys.tolist(), bounds.T, strict=True):
        kept = np.flatnonzero((image > 0) & (mask_draw(np.arange(784), key) >= THRESHOLD))
        padding = [0] * (-(len(kept) + 1) % UNROLL)
        assert (rows[first:last] // LANES).tolist() == [*kept, 784, *padding]
        assert values[first:last].tolist() == [*image[kept], 255, *padding]
