"""`keras-compnet audit`."""

from argparse import Namespace

from keras_compnet.audit import folder
from keras_compnet.audit.corrections import archive_of
from keras_compnet.audit.folder import CORRECTED, LABELS, PAGE, TABLE
from keras_compnet.evaluation import audit_boxes

from . import inputs


def run(arguments: Namespace) -> str:
    if arguments.apply:
        return _apply(arguments)
    annotations, out = inputs.read_labels(arguments.data, arguments, arguments.classes), arguments.out
    backbone, options = inputs.load_backbone(arguments)
    print(f"Auditing {len(annotations)} frames of {annotations.format} labels in {arguments.data}")
    options |= {
        name: getattr(arguments, name) for name in ("keep_graded", "masks", "doubtful", "visible_only", "skip_broken")
    }
    review = audit_boxes(
        annotations, out, backbone=backbone, seed=arguments.seed, verbose=not arguments.quiet, **options
    )
    saved = f"Saved {out / TABLE}, {out / LABELS} and {out / PAGE}"
    return f"{review}\n{review.filling}\n{saved}"


def _apply(arguments: Namespace) -> str:
    # Read all splits, since an earlier file of decisions may be about any of them.
    annotations = inputs.read_labels(arguments.data, Namespace(**vars(arguments) | {"split": "all"}), arguments.classes)
    with folder.opened(annotations, arguments.out, CORRECTED) as audit:
        count, notes = audit.apply(arguments.apply)
    target = arguments.out / CORRECTED
    changed = f"{count} box{'es' * (count != 1)} changed by the decisions in {archive_of(target)}"
    return "\n".join([*notes, f"Saved {target}, with {changed}"])
