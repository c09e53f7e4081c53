"""The formats of saved files, and what an older file needs to behave as it did. See docs/development.md."""

from collections.abc import Mapping
from typing import Any, NamedTuple

# Stands for a figure that was not measured, or that an older format did not keep.
UNKNOWN = -1.0


class Migration(NamedTuple):
    """What a format added, each with the value that reproduces the formats before it."""

    settings: Mapping[str, Any] = {}
    weights: Mapping[str, float] = {}  # by the layer's `saved_as` and the weight's name


MIGRATIONS = {
    2: Migration({"whitened_channels": 256}, {"head/held_out_accuracy": UNKNOWN, "head/images_per_class": UNKNOWN}),
}


def current_format() -> int:
    return max(MIGRATIONS)


def since(version: int) -> Migration:
    """All that was added after `version`."""
    if version > current_format():
        raise ValueError(f"This model has format {version}, newer than {current_format()}. Upgrade keras_compnet.")
    later = [migration for number, migration in MIGRATIONS.items() if number > version]
    return Migration(*({k: v for migration in later for k, v in migration[part].items()} for part in (0, 1)))


def saved_settings(saved: Mapping[str, Any], version: int, names: list[str]) -> dict[str, Any]:
    """The settings `names` of a saved model. None takes today's default, which the model never had."""
    known = {**since(version).settings, **saved}
    if missing := [name for name in names if name not in known]:
        raise ValueError(f"This model of format {version} lacks the settings {missing}. Its file is damaged.")
    return {name: known[name] for name in names}
