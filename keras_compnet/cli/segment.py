"""`keras-compnet segment`."""

from argparse import Namespace

from keras_compnet import data


def run(arguments: Namespace) -> str:
    annotations = data.read_boxes(
        arguments.data,
        arguments.frames,
        split=arguments.split,
        class_names=arguments.classes,
        columns=arguments.columns,
    )
    options = {"visible_only": arguments.visible_only, "skip_broken": arguments.skip_broken}
    count = data.segment_boxes(annotations, arguments.out, model=arguments.sam, verbose=not arguments.quiet, **options)
    return f"Saved {arguments.out}, with {count} masks"
