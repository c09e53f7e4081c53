"""The quick-start notebook, at a small size. It needs the `hub` and `docs` extras."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.tensorflow
pytest.importorskip("keras_hub")
nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))


@pytest.mark.slow
def test_the_notebook_draws_overlays_and_writes_for_tensorboard(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[1] / "examples/quick_start.ipynb", 4)
    [parameters] = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source = "SIZE, COUNT, EPOCHS = 48, 36, 1"
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)
    assert any("image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.get("outputs", ()))
    assert {path.parent.name for path in tmp_path.glob("logs/*/events*")} == {"train", "validation", "occlusion"}
