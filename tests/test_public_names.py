"""Programs written against a release keep working: `public_names.json` holds what was released.

After adding a name or an optional argument, record it with `python tests/test_public_names.py`.
"""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import pytest

from keras_compnet.cli.arguments import parser

pytestmark = pytest.mark.tensorflow

RECORD = Path(__file__).with_name("public_names.json")
MODULES = (
    "backbones callbacks constraints data evaluation initialization layers losses models occlusion plots "
    "regularizers synthetic.objects tuning"
).split()
# Classes that users are given and do not make, and the documented members of classes that have others too.
NOT_CONSTRUCTED = {
    "Adaptation",
    "Annotations",
    "BoxReview",
    "CompNet",
    "DetectionReport",
    "FrameExplanation",
    "RecallReport",
    "Report",
}
MEMBERS = {
    "CompNet": "compile adapt fit predict evaluate predict_on_batch train_on_batch test_on_batch explain add_classes "
    "add_images recalibrate remove_classes calibrate_rejection export class_names adapted adaptation summary "
    "rejection_threshold heads explain_boxes learn_scenes visible_only detect has_detector",
    "DetectionReport": "to_csv",
    "RecallReport": "to_csv",
    "BoxReview": "agreement by_grade doubtful write",
    "FrameExplanation": "visible_masks hidden_masks amodal_masks",
    "CompNetHead": "call",
    "FeatureCache": "features",
    "VMFKernel": "call concentration",
    "CompositionalMixture": "call coefficients",
    "OccluderModel": "call coefficients",
    "OcclusionReasoning": "call prior",
    "CompositionalHead": "call",
    "OcclusionGenerator": "occlude",
    "CompNetHyperModel": "settings learning_rate build fit",
    "Report": "accuracy gain_over calibration_error confusion confusion_at localisation localisation_at clean_marked "
    "real_levels to_dict to_json to_csv",
}


def public_objects():
    for path in ["keras_compnet", *(f"keras_compnet.{name}" for name in MODULES)]:
        module = importlib.import_module(path)
        for name in module.__all__:
            item = getattr(module, name)
            yield f"{path}.{name}", item
            for member in MEMBERS.get(name, "").split():
                yield f"{path}.{name}.{member}", getattr(item, member)


def arguments(name, item):
    """Each as text: positional ones with their place, the others by name, and any default."""
    if not callable(item) or name.rpartition(".")[2] in NOT_CONSTRUCTED:
        return []
    parameters = list(inspect.signature(item).parameters.values())
    is_method = name.split(".")[-2] in MEMBERS
    return [
        f"{place}:" * (one.kind == one.POSITIONAL_OR_KEYWORD) + str(one.replace(annotation=one.empty))
        for place, one in enumerate(parameters[is_method:])
    ]


def flag(action):
    name = "/".join(action.option_strings) or action.dest
    return f"{name}{list(action.choices or '') or ''}" + ("" if action.required else f"={action.default}")


def today():
    from keras_compnet.training.recipes import RECIPES

    names = {name: arguments(name, item) for name, item in public_objects()}
    [commands] = (action.choices for action in parser()._actions if action.dest == "command")
    names |= {f"keras-compnet {name}": list(map(flag, command._actions[1:])) for name, command in commands.items()}
    return names | {"settings": [f"{field.name}=..." for field in dataclasses.fields(RECIPES["default"])]}


def breaks(released, now):
    lost = [name for name in released if name not in now]
    for name in released.keys() & now.keys():
        lost += [f"{name}: lost {old}" for old in released[name] if old not in now[name]]
        added = [new for new in now[name] if new not in released[name]]
        lost += [f"{name}: now requires {new}" for new in added if "=" not in new and not new.startswith("*")]
    return lost


def test_released_names_and_arguments_still_work():
    assert breaks(json.loads(RECORD.read_text()), today()) == []


def test_every_public_name_is_recorded():
    assert json.loads(RECORD.read_text()) == today(), "Run `python tests/test_public_names.py`."


@pytest.mark.parametrize("now", [{}, {"f": ["0:a"]}, {"f": ["0:a", "b=2"]}, {"f": ["0:a", "b=1", "c"]}])
def test_a_break_is_noticed(now):
    assert breaks({"f": ["0:a", "b=1"]}, now) and not breaks({"f": ["0:a"]}, {"f": ["0:a", "b=1"], "g": []})


if __name__ == "__main__":
    if RECORD.exists() and (found := breaks(json.loads(RECORD.read_text()), today())):
        raise SystemExit("These would break released programs:\n" + "\n".join(found))
    rows = [f"  {json.dumps(name)}: {json.dumps(listed)}" for name, listed in sorted(today().items())]
    RECORD.write_text("{\n" + ",\n".join(rows) + "\n}\n")
