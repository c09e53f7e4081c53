"""Runs the numerical tests and the speed benchmarks on this backend's accelerator. Downloads nothing.

KERAS_BACKEND=jax python benchmarks/accelerator.py

The whole model is a random ResNet-50 in mixed precision. Other options, such as --size, go to speed.py.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHERE = "import keras; x = keras.ops.ones(2) + 1; print(x.device)"
TESTS = ["-m", "pytest", "-q", "tests/core", "tests/layers", "tests/initialization", "tests/training/test_training.py"]
MODEL = ["--backbone", "ResNet50", "--no-weights", "--policy", "mixed_float16"]
# The others are about the host, and need TensorFlow's loaders.
PARTS = ["--parts", "head", "latency", "adapt", "fine_tuning", "cache"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--allow-cpu", action="store_true", help="run even without an accelerator")
    options, passed_on = parser.parse_known_args()
    # Every step is a process of its own, and none may claim all the device's memory.
    shared = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    device = subprocess.check_output([sys.executable, "-c", WHERE], env=shared, text=True).strip()
    if "cpu" in device.lower() and not options.allow_cpu:
        sys.exit(f"This backend sees no accelerator, only {device}. Install its GPU build, or pass --allow-cpu.")
    print(f"Device: {device}", flush=True)
    # The tests' tolerances are for float32, which recent GPUs shorten in matrix products unless told not to.
    exact = shared | {"NVIDIA_TF32_OVERRIDE": "0", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    subprocess.run([sys.executable, *TESTS], cwd=ROOT, env=exact, check=True)
    with tempfile.TemporaryDirectory() as out:  # Or else times from the CPU could be taken for these.
        speed = ["benchmarks/speed.py", "--out", out, *PARTS, *MODEL, *passed_on]
        subprocess.run([sys.executable, *speed], cwd=ROOT, env=shared, check=True)


if __name__ == "__main__":
    main()
