"""`keras-compnet audit`."""

from argparse import Namespace

from keras_compnet import data
from keras_compnet.evaluation import apply_decisions, audit_boxes
from keras_compnet.evaluation.audit.auditing import LABELS, PAGE, TABLE
from keras_compnet.evaluation.decisions import accepted_edits

from . import inputs


def run(arguments: Namespace) -> str:
    annotations, out = inputs.read_labels(arguments.data, arguments, arguments.classes), arguments.out
    if arguments.apply:
        return _apply(annotations, arguments)
    backbone, options = inputs.load_backbone(arguments)
    print(f"Auditing {len(annotations)} frames of {annotations.format} labels in {arguments.data}")
    options |= {name: getattr(arguments, name) for name in ("keep_graded", "doubtful", "visible_only", "skip_broken")}
    review = audit_boxes(
        annotations, out, backbone=backbone, seed=arguments.seed, verbose=not arguments.quiet, **options
    )
    return f"{review}\nSaved {out / TABLE}, {out / LABELS} and {out / PAGE}"


def _apply(annotations: data.Annotations, arguments: Namespace) -> str:
    """On top of the audit's own copy, if it is there, so that the result has the occlusion too."""
    base, target = arguments.data, arguments.out / "corrected"
    if (arguments.out / TABLE).is_file() and (filled := arguments.out / LABELS).is_dir():
        accepted_edits(annotations, arguments.apply)  # It refuses the decisions on other labels.
        copy = inputs.read_labels(filled, Namespace(**vars(arguments) | {"split": "all"}), arguments.classes)
        if _contents(copy) == _contents(annotations):
            base, annotations = filled, copy
    count = apply_decisions(annotations, arguments.apply, target)
    return f"Saved {target}: {base}, with {count} box{'es' * (count != 1)} changed"


def _contents(annotations: data.Annotations) -> list:
    return sorted((box.place, box.label, box.box) for frame in annotations.listed for box in frame.boxes)
