"""Models saved by earlier releases open whole, and give the answers that they gave then."""

from pathlib import Path

import keras
import numpy as np
import pytest
from golden import make

GOLDEN = Path(make.__file__).parent
FILES = sorted(path.with_suffix("").relative_to(GOLDEN) for path in GOLDEN.glob("format_*/*.npz"))

# Keras only warns when it leaves out an optimizer's state or a container of layers.
pytestmark = pytest.mark.filterwarnings("error:Skipping")


def opened(path):
    if path.suffix == ".keras":
        return keras.saving.load_model(path, safe_mode=True)
    model = make.unfitted()
    model.compile()
    model.optimizer.build(model.trainable_variables)
    model.load_weights(path)
    return model


def assert_answers(model, name):
    expected = dict(np.load(GOLDEN / f"{name}.npz"))
    found = make.answers(model, expected.pop("x"), expected.pop("y"))
    if "loss" in expected:
        # Adam magnifies the rounding of tiny gradients, so the step is judged against its own length.
        step, wanted = (x.pop("predict_after_a_step") - x["predict"] for x in (found, expected))
        np.testing.assert_allclose(step, wanted, atol=0.05 * np.abs(wanted).max(), err_msg="the step")
    for key, value in expected.items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(found[key], value, rtol=1e-4, atol=1e-4, err_msg=key)
        else:
            np.testing.assert_array_equal(found[key], value, err_msg=key)


@pytest.mark.parametrize("name", FILES, ids=str)
def test_a_golden_file_gives_its_answers(name):
    assert_answers(opened(GOLDEN / name), name)


def test_a_lost_optimizer_state_would_be_noticed():
    model = opened(GOLDEN / "format_1/trainable.keras")
    model.compile(type(model.optimizer).from_config(model.optimizer.get_config()))
    with pytest.raises(AssertionError, match="the step"):
        assert_answers(model, "format_1/trainable.keras")


def test_no_kind_of_model_is_missing_from_the_first_format():
    assert len([name for name in FILES if name.parent.name == "format_1"]) == 8
