"""Times how long the command takes to refuse a wrong path or option, against importing TensorFlow."""

import functools
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from steps import Row

from timing.measuring import Setup, best_seconds

COMMAND = str(Path(sys.executable).with_name("keras-compnet"))
MISTAKES = ["train no-such-folder", "predict no-such.keras .", "export no-such.keras --out a.onnx", "train . --epoch=x"]


def run(*words: str, fails: bool) -> None:
    assert bool(subprocess.run(words, capture_output=True).returncode) == fails


def startup(setup: Setup) -> Iterator[Row]:
    functions = {words: functools.partial(run, COMMAND, *words.split(), fails=True) for words in MISTAKES}
    functions["import"] = functools.partial(run, sys.executable, "-c", "import tensorflow", fails=False)
    took = best_seconds(functions, setup.rounds)
    slowest = max(map(took.get, MISTAKES))
    yield "The command line", {"The slowest refusal / importing TensorFlow": f"{slowest / took['import']:.3f}"}
