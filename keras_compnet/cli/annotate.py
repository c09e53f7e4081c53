"""`keras-compnet annotate`."""

from argparse import Namespace

from keras_compnet.audit.page.building import review_page
from keras_compnet.audit.queues import queues_of
from keras_compnet.audit.review import claiming_target, review_boxes
from keras_compnet.saving.outputs import claiming

from . import inputs
from .preflight import check_writable


def run(arguments: Namespace) -> str:
    model = inputs.load_compnet(arguments.model)
    annotations = inputs.read_labels(arguments.data, arguments, model.class_names)
    page = arguments.html or arguments.out.resolve().with_name(f"{arguments.out.resolve().stem}-doubtful.html")
    check_writable("--html", page, ".html", ".htm")
    options = {"visible_only": arguments.visible_only, "skip_broken": arguments.skip_broken}
    with claiming_target(annotations, arguments.out) as copy, claiming(page) as output:
        options |= {"thresholds": arguments.thresholds, "verbose": not arguments.quiet}
        review = review_boxes(model, annotations, **options)
        queues = queues_of(review, arguments.doubtful)
        with output.replacing(page) as partial:
            partial.write_text(review_page(review, queues, page.parent), "utf-8", "backslashreplace")
            review.write_to(copy, arguments.out, filling := review.filled(arguments.keep_graded))
    return f"{review}\n{filling}\n{queues}\nSaved {arguments.out} and {page}"
