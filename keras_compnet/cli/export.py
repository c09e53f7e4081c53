"""`keras-compnet export`."""

from argparse import Namespace

from . import inputs


def run(arguments: Namespace) -> str:
    options = {
        name: getattr(arguments, name)
        for name in ("occlusion_map", "unknown_score", "known_masks", "boxes", "visible_only")
    }
    model = inputs.load_compnet(arguments.model)
    model.export(arguments.out, verbose=False, **options)
    return f"Saved {arguments.out}"
