"""Times how long the command takes to refuse a wrong path or option, against importing TensorFlow."""

import functools
import subprocess
import sys
from pathlib import Path

from measuring import best_seconds, print_table

COMMAND = str(Path(sys.executable).with_name("keras-compnet"))
MISTAKES = ["train no-such-folder", "predict no-such.keras .", "export no-such.keras --out a.onnx", "train . --epoch=x"]


def run(*words: str, fails: bool) -> None:
    assert bool(subprocess.run(words, capture_output=True).returncode) == fails


def main() -> None:
    functions = {words: functools.partial(run, COMMAND, *words.split(), fails=True) for words in MISTAKES}
    functions["import"] = functools.partial(run, sys.executable, "-c", "import tensorflow", fails=False)
    took = best_seconds(functions, rounds=3)
    print_table(["Command", "Time / importing TensorFlow"], ([f"`{x}`", took[x] / took["import"]] for x in MISTAKES), 3)


if __name__ == "__main__":
    main()
