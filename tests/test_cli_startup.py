"""What the command does before it starts its work."""

import subprocess
import sys
from pathlib import Path

import pytest

from keras_compnet.cli.main import main

ROOT = Path(__file__).parents[1]


def test_help_imports_nothing_heavy():
    script = """
import sys
from keras_compnet_cli.main import main
try:
    main(["train", "--help"])
finally:
    assert not {"keras", "keras_compnet", "numpy", "tensorflow"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--backbone" in done.stdout


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("", "COMMAND"),
        ("train data --epochs -1", "--epochs"),
        ("train data --image-size 100000", "2048"),
        ("train data --reject 5", "below 1"),
        ("train data --reject 0", "above 0"),
        ("train data --validation-split nan", "below 1"),
        ("predict model.keras", "IMAGES"),
        ("evaluate model.keras data --format xml", "json"),
    ],
)
def test_usage_errors_are_one_line(capsys, argv, cause):
    with pytest.raises(SystemExit) as stop:
        main(argv.split())
    out, err = capsys.readouterr()
    assert (stop.value.code, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


@pytest.mark.slow
def test_tensorflow_adds_nothing_to_an_error():
    script = "from keras_compnet_cli.main import main; main(['train', 'missing'])"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert line.startswith("keras-compnet: error:") and "missing" in line
