"""`keras-compnet audit`."""

from argparse import Namespace

from keras_compnet.audit import folder
from keras_compnet.audit.corrections import archive_of
from keras_compnet.audit.folder import CORRECTED, HANDOVER, LABELS, OTHERS, PAGE
from keras_compnet.evaluation import audit_boxes

from . import inputs


def run(arguments: Namespace) -> str:
    if arguments.apply:
        return _apply(arguments)
    annotations, out = inputs.read_labels(arguments.data, arguments, arguments.classes), arguments.out
    backbone, options = inputs.load_backbone(arguments)
    print(f"Auditing {len(annotations)} frames of {annotations.format} labels in {arguments.data}")
    names = "predictions", "detect", "threshold", "keep_graded", "masks", "doubtful", "visible_only", "skip_broken"
    options |= {name: getattr(arguments, name) for name in names}
    review = audit_boxes(
        annotations, out, backbone=backbone, seed=arguments.seed, verbose=not arguments.quiet, **options
    )
    written = [name for name in (*OTHERS, LABELS, HANDOVER) if (out / name).exists()]
    saved = f"Saved {', '.join(written)} in {out}. Open {out / PAGE}."
    return "\n".join(str(one) for one in (review, review.filling, review.recall, review.shown, saved) if one)


def _apply(arguments: Namespace) -> str:
    # Read all splits, since an earlier file of decisions may be about any of them.
    annotations = inputs.read_labels(arguments.data, Namespace(**vars(arguments) | {"split": "all"}), arguments.classes)
    with folder.opened(annotations, arguments.out, CORRECTED) as audit:
        count, notes = audit.apply(arguments.apply)
    target = arguments.out / CORRECTED
    changed = f"{count} box{'es' * (count != 1)} changed by the decisions in {archive_of(target)}"
    return "\n".join([*notes, f"Saved {target}, with {changed}"])
