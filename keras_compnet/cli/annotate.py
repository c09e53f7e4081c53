"""`keras-compnet annotate`."""

from argparse import Namespace

from keras_compnet.evaluation.review import check_target, review_boxes
from keras_compnet.evaluation.review_page import review_page
from keras_compnet.saving.files import replacing

from . import inputs
from .preflight import check_writable


def run(arguments: Namespace) -> str:
    model = inputs.load_compnet(arguments.model)
    annotations = inputs.read_labels(arguments.data, arguments, model.class_names)
    check_target(annotations, arguments.out)
    page = arguments.html or arguments.out.resolve().with_name(f"{arguments.out.resolve().stem}-doubtful.html")
    check_writable("--html", page, ".html", ".htm")
    options = {"visible_only": arguments.visible_only, "skip_broken": arguments.skip_broken}
    review = review_boxes(model, annotations, thresholds=arguments.thresholds, verbose=not arguments.quiet, **options)
    with replacing(page) as partial:
        partial.write_text(review_page(review, arguments.doubtful), "utf-8", "backslashreplace")
        review.write(arguments.out, keep_graded=arguments.keep_graded)
    return f"{review}\nSaved {arguments.out} and {page}"
