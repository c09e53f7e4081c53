"""The count of identity switches, at small size."""

import numpy as np
import pytest
import tracking
from conftest import make_backbone
from label_files import write

pytestmark = [pytest.mark.tensorflow, pytest.mark.traced, pytest.mark.slow]


@pytest.fixture
def backbone(tmp_path, few_fences, few_samples):
    make_backbone().save(path := str(tmp_path / "backbone.keras"))
    return path


def test_two_objects_that_swap_places_are_two_switches():
    boxes = {"any": np.array([[0.0, 0, 20, 20], [50, 0, 70, 20]])}
    clip = [tracking.Seen(None, np.array(ids), boxes) for ids in [[0, 1]] * 3 + [[1, 0]] * 3]
    assert tracking.scores(clip[:3], "any", 10) == [0, 1]
    assert tracking.scores(clip, "any", 10) == [2, 0.5]


def test_the_tables_of_tracking(backbone, tmp_path, capsys):
    sequence = write("mot", tmp_path / "clip", {str(time): [("car", (2, 2, 20, 20), 0)] for time in range(3)})
    tracking.main(f"--backbone {backbone} --size 32 --train-frames 12 --clips 2 --length 4 --mot {sequence}".split())
    drawn, labelled = capsys.readouterr().out.split("## ")[1:]
    assert tracking.ESTIMATED in drawn and "nan" not in drawn
    assert f"| {tracking.VISIBLE} | 0.0 |  | 100.0 |" in labelled
