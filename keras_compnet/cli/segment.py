"""`keras-compnet segment`."""

from argparse import Namespace

from keras_compnet import data

from . import inputs


def run(arguments: Namespace) -> str:
    annotations = inputs.read_labels(arguments.data, arguments, arguments.classes)
    options = {"visible_only": arguments.visible_only, "skip_broken": arguments.skip_broken}
    count = data.segment_boxes(annotations, arguments.out, model=arguments.sam, verbose=not arguments.quiet, **options)
    return f"Saved {arguments.out}, with {count} masks"
