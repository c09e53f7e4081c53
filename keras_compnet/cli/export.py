"""`keras-compnet export`."""

from argparse import Namespace

from . import inputs
from .preflight import EXPORT_FORMATS


def run(arguments: Namespace) -> str:
    options = {name: getattr(arguments, name) for name in ("occlusion_map", "unknown_score", "known_masks")}
    model = inputs.load_compnet(arguments.model)
    model.export(arguments.out, EXPORT_FORMATS[arguments.out.suffix], verbose=False, **options)
    return f"Saved {arguments.out}"
