"""`keras-compnet annotate`."""

from argparse import Namespace

from keras_compnet.evaluation.review import review_boxes, targets_of
from keras_compnet.saving.files import replacing

from . import inputs
from .preflight import check_writable


def run(arguments: Namespace) -> str:
    model = inputs.load_compnet(arguments.model)
    annotations = inputs.read_labels(arguments.data, arguments, arguments.split, model.class_names)
    targets_of(annotations, arguments.out)
    page = arguments.html or arguments.out.resolve().with_name(f"{arguments.out.resolve().stem}-doubtful.html")
    check_writable("--html", page, ".html", ".htm")
    options = {"visible_only": arguments.visible_only, "skip_broken": arguments.skip_broken}
    review = review_boxes(model, annotations, thresholds=arguments.thresholds, verbose=not arguments.quiet, **options)
    review.write(arguments.out, keep_graded=arguments.keep_graded)

    from .doubts_page import doubts_page

    with replacing(page) as partial:
        text = doubts_page(
            f"Doubtful boxes in {arguments.data}", model, review, arguments.doubtful, arguments.visible_only
        )
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
    return f"{review}\nSaved {arguments.out} and {page}"
