"""Checks this backend's accelerator against the CPU, and measures it. It downloads nothing.

KERAS_BACKEND=jax python benchmarks/accelerator.py

1. `answers` runs fit, explain and detect on both, with a small backbone, and compares the answers and the times.
2. `tests` runs the numerical tests on the accelerator.
3. `speed` runs speed.py on a random ResNet-50 in mixed precision. Other options, such as --size, go to that script.

It goes through all three, and ends with an error if any of them failed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from steps import in_new_process, print_tables
from timing.agreement import answers, compared

ROOT = Path(__file__).resolve().parents[1]
WHERE = "import keras; x = keras.ops.ones(2) + 1; print(x.device)"
TESTS = ["-m", "pytest", "-q", "tests/core", "tests/layers", "tests/initialization", "tests/training/test_training.py"]
MODEL = ["--backbone", "ResNet50", "--no-weights", "--policy", "mixed_float16"]
# The others are about the host, and need TensorFlow's loaders.
PARTS = ["--parts", "head", "latency", "adapt", "fine_tuning", "cache"]
# Every step is a process of its own, and none may claim all the device's memory.
SHARED = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
# The tolerances are for float32, which recent GPUs shorten in matrix products unless told not to.
EXACT = SHARED | {"NVIDIA_TF32_OVERRIDE": "0", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
ON_CPU = {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu", "KERAS_TORCH_DEVICE": "cpu"}


def answers_agree(frames: int) -> bool:
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for variables in (ON_CPU, EXACT):
            with mock.patch.dict(os.environ, variables):
                found.append(in_new_process(answers, Path(folder), frames))
    print_tables(rows := list(compared(*found)))
    return all(cells["Agrees"] == "yes" for _, cells in rows)


def succeeds(words: list[str], variables: dict[str, str]) -> bool:
    return subprocess.run([sys.executable, *words], cwd=ROOT, env=os.environ | variables, check=False).returncode == 0


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--allow-cpu", action="store_true", help="run even without an accelerator")
    parser.add_argument("--only", choices=["answers", "tests", "speed"], help="run just this step")
    parser.add_argument("--training-frames", type=int, default=48, help="for `answers` (default: %(default)s)")
    options, passed_on = parser.parse_known_args(argv)
    device = subprocess.check_output([sys.executable, "-c", WHERE], env=os.environ | SHARED, text=True).strip()
    if "cpu" in device.lower() and not options.allow_cpu:
        sys.exit(f"This backend sees no accelerator, only {device}. Install its GPU build, or pass --allow-cpu.")
    print(f"Device: {device}\n", flush=True)
    with tempfile.TemporaryDirectory() as out:  # Or else times from the CPU could be taken for these.
        steps = {
            "answers": lambda: answers_agree(options.training_frames),
            "tests": lambda: succeeds(TESTS, EXACT),
            "speed": lambda: succeeds(["benchmarks/speed.py", "--out", out, *PARTS, *MODEL, *passed_on], SHARED),
        }
        failed = [name for name, step in steps.items() if options.only in (None, name) and not step()]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
