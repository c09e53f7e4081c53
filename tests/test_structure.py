import ast
import configparser
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A module may import from its own tier and from those before it.
TIERS = [
    "math checks synthetic constraints recipes batches framing devices naming intake training",
    "layers losses regularizers",
    "initialization backbones caching search explanation exporting",
    "model builder",
    "data occlusion",
    "evaluation",
    "plots",
    "callbacks tuning",
    "cli __init__ __main__",
]
TIER = {name: tier for tier, names in enumerate(TIERS) for name in names.split()}
FILES = sorted(path.relative_to(ROOT) for path in (ROOT / "keras_compnet").rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", FILES, ids=str)
def test_imports_point_one_way(path):
    tier = TIER[path.parts[1].removesuffix(".py")]
    for parts in imports(path):
        if parts[0] == "keras_compnet":
            assert TIER.get(parts[1], TIER["__init__"]) <= tier, parts
        assert parts[:2] != ["keras", "src"]
        assert parts[0] != "tensorflow" or tier > TIER["builder"]


def test_every_package_is_shipped():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert {".".join(path.parent.parts) for path in FILES} <= set(setup["options"]["packages"].split())
