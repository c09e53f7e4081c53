"""What the command does before it starts its work."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from keras_compnet.cli.main import main

pytestmark = pytest.mark.tensorflow

ROOT = Path(__file__).parents[2]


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


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("train missing", "missing"),
        ("train . --backbone missing.keras", "missing.keras"),
        ("train . --weights missing.h5", "--weights"),
        ("train . --occluders missing", "missing"),
        ("train . --out model.h5", "--out"),
        ("train . --reject 0.1 --validation-split 0", "--validation-split"),
        ("predict cut.keras .", "cut short"),
        ("predict model.keras . missing.jpg", "missing.jpg"),
        ("predict model.keras . --overlays cut.keras/maps", "--overlays"),
        ("evaluate model.keras . --html report.pdf", "--html"),
        ("evaluate model.keras . --baseline-from missing", "--baseline-from"),
        ("annotate model.keras . --out a.csv --frames missing", "--frames"),
        ("export model.keras --out model.pb", ".onnx"),
        ("export model.keras --out model.onnx --threshold 0.3", "--detect"),
        ("demo --out demo.jpg", "--out"),
    ],
)
def test_a_wrong_path_is_refused_before_anything_heavy_is_imported(tmp_path, argv, cause):
    zipfile.ZipFile(tmp_path / "model.keras", "w").close()
    (tmp_path / "cut.keras").write_text("PK")
    script = "import sys; from keras_compnet_cli.main import main; print(main(), 'numpy' in sys.modules)"
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", script, *argv.split()], **options)
    [line] = done.stderr.splitlines()
    assert done.stdout == "1 False\n" and line.startswith("keras-compnet: error:") and cause in line


@pytest.mark.slow
def test_tensorflow_adds_nothing_to_an_error():
    script = "from keras_compnet_cli.main import main; main(['train', 'benchmarks', '--backbone', 'Missing'])"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert line.startswith("keras-compnet: error:") and "Missing" in line
