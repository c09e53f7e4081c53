"""The formats of saved files, and what an older file needs to behave as it did. See docs/development.md."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras

from keras_compnet._core.types import Config

# Stands for a figure that was not measured, or that an older format did not keep.
UNKNOWN = -1.0


class Migration(NamedTuple):
    """What a format added, each with the value that reproduces the formats before it, and what it dropped."""

    settings: Mapping[str, object] = {}
    weights: Mapping[str, float] = {}  # by the layer's `saved_as` and the weight's name, or * for its others
    retired: Sequence[str] = ()  # weights that a layer no longer has. `legacy` reads those of an older file
    trained: Sequence[str] = ()  # weights that became trainable, by their layer's name and their own
    dropped: Sequence[str] = ()  # weights that a layer no longer has, and that no answer depended on


MIGRATIONS = {
    2: Migration({"whitened_channels": 256}, {"head/held_out_accuracy": UNKNOWN, "head/images_per_class": UNKNOWN}),
    3: Migration(
        {"fill_hidden": False, "restoration_weight": 0.0, "occluded_share": 0.75},
        {"head/stale": 0.0},
    ),
    4: Migration(
        {"find_fences": False, "refine_map": False},
        {"fence_finder/*": 0.0, "map_refiner/*": 0.0},
    ),
    5: Migration({"cell_weight": 0.0}),
    6: Migration(),  # a model may hold what it learnt from frames, as its own variables
    7: Migration(),  # those may state a smaller size for the mask head's input
    8: Migration(  # a model may also hold the user's occluders, as its own variables
        {"joint_layers": True, "occluder_edges": False, "simplex_gradient": False}
        | dict.fromkeys(["kernel_regularizer", "kernel_constraint", "similarity_regularizer"])
        | dict.fromkeys(["coefficient_regularizer", "coefficient_constraint"]),
        {"head/held_out_images": UNKNOWN},
    ),
    9: Migration(),  # what it learnt from frames is the weights of its box head; see `legacy.files`
    10: Migration(
        {"discriminant": False, "colour": False, "learn_presence": False},
        {
            "fence_finder/gates": 0.0,
            "fence_finder/gate_thresholds": 0.0,
            "fence_segmenter/*": 0.0,
            "discriminant/*": 0.0,
            "discriminant/region": 1.0,
            "presence/*": 0.0,
            "presence/probabilities": 1.0,
            "presence/expected_evidence": 1.0,
            "presence/gate_bias": 30.0,
        },
    ),
    11: Migration({"check_boxes": False}),  # it holds a hash of the user's occluders, and no longer their pixels
    12: Migration(  # it names the variables of its optimizer
        dict.fromkeys(["kernel_layer", "mixture_layer", "occluder_layer"]),
        retired=[f"fence_finder/{name}" for name in ("kernel", "bias", "output_kernel", "output_bias", "threshold")],
    ),
    13: Migration(
        {"colour_constancy": False, "detach_mixture_loss": False, "train_discriminant": True},
        {
            "discriminant/correction": 0.0,
            "discriminant/decay": 0.1,
            "discriminant/constancy": 0.0,
            "class_prior/*": 0.0,
            "class_prior/images": 1000.0,
            "novelty/rate": 0.05,
            "map_refiner/smoothing": 0.0,
        },
        trained=["discriminant/correction"],
        dropped=["head/image_hashes"],
    ),
    14: Migration(),  # a model may have a detector, and its config says with how many dense heads
    15: Migration(weights={"discriminant/share_exponent": 0.0, "discriminant/min_visibility": 0.0}),
}


def current_format() -> int:
    return max(MIGRATIONS)


def since(version: int) -> Migration:
    """All that was added after `version`."""
    if version > current_format():
        raise ValueError(f"This model has format {version}, newer than {current_format()}. Upgrade keras_compnet.")
    later = [migration for number, migration in MIGRATIONS.items() if number > version]
    settings = {name: value for one in later for name, value in one.settings.items()}
    return Migration(settings, {name: value for one in later for name, value in one.weights.items()})


def untrained_without_names() -> list[str]:
    """Formats up to 11 name no part of an optimizer's state, and have none for these weights."""
    return [name for migration in MIGRATIONS.values() for name in migration.trained]


def is_retired(name: str) -> bool:
    return any(name in migration.retired for migration in MIGRATIONS.values())


def is_dropped(name: str) -> bool:
    return any(name in migration.dropped for migration in MIGRATIONS.values())


def settings_config(settings: object) -> Config:
    return {"format_version": current_format(), "settings": keras.saving.serialize_keras_object(vars(settings))}


def split_config(config: Config, names: list[str]) -> tuple[Config, Config]:
    """The rest of a saved config, and its settings `names`. None takes today's default, which the model never had."""
    rest = dict(config)
    known = {**since(rest.pop("format_version")).settings, **rest.pop("settings")}
    if missing := [name for name in names if name not in known]:
        raise ValueError(f"This model lacks the settings {missing}, so its file is damaged.")
    return rest, keras.saving.deserialize_keras_object({name: known[name] for name in names})
