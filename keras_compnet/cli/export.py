"""`keras-compnet export`."""

from argparse import Namespace

from keras_compnet.saving.outputs import claiming

from . import inputs

_SAVED_MODEL = "saved_model.pb", "fingerprint.pb", "variables/*", "assets/*", "assets.extra/class_names.json"


def run(arguments: Namespace) -> str:
    options = {
        name: getattr(arguments, name)
        for name in ("occlusion_map", "unknown_score", "known_masks", "boxes", "detect", "visible_only")
    }
    options |= {} if arguments.threshold is None else {"threshold": arguments.threshold}
    out = arguments.out
    places = None if out.suffix else [file for pattern in _SAVED_MODEL for file in out.glob(pattern)]
    with claiming(out, places, is_folder=not out.suffix) as output, output.replacing(out) as partial:
        inputs.load_compnet(arguments.model).export(partial, verbose=False, **options)
    return f"Saved {arguments.out}"
