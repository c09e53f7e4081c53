"""import-linter checks which way imports point. This checks what a user finds at the top."""

import pkgutil

import pytest
from conftest import run_python
from test_public_names import MODULES

import keras_compnet

pytestmark = pytest.mark.tensorflow

PUBLIC = sorted({name.partition(".")[0] for name in MODULES} | {"cli"})
INNER = "audit detection fences frames head inference labels legacy refiner saving structures training video".split()


def test_the_top_holds_only_the_packages_of_the_layout():
    found = [one for one in pkgutil.iter_modules(keras_compnet.__path__) if one.name != "__main__"]
    assert [one.name for one in found if not (one.ispkg and one.name.startswith("_"))] == sorted(PUBLIC + INNER)


@pytest.mark.slow
def test_public_modules_resolve_but_the_heavy_ones_wait_until_they_are_used():
    code = """
        import sys, keras_compnet
        waiting = {f"keras_compnet.{name}" for name in ("callbacks", "data", "evaluation", "plots", "tuning")}
        assert not (waiting | {"keras_tuner", "tensorflow_datasets"}) & set(sys.modules)
        print(*(getattr(keras_compnet, name).__name__ for name in sys.argv[1:]))
    """
    assert run_python(code, *PUBLIC).split() == [f"keras_compnet.{name}" for name in PUBLIC]


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="plot'"):
        keras_compnet.plot  # noqa: B018
