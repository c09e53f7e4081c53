"""Prints the tables of docs/speed.md. If it is stopped, run it again, and it goes on. Leave the machine to it."""

import argparse
import dataclasses
import os
import platform
from pathlib import Path

import keras
from steps import Steps, print_tables
from timing.detection import detection
from timing.growth import audit, crowds, growth
from timing.head import head
from timing.latency import latency
from timing.measuring import Setup
from timing.page import page
from timing.startup import startup
from timing.training import adapt, cache, classes, fine_tuning, first_fit
from timing.video import video

PARTS = {
    x.__name__: x
    for x in (
        latency,
        adapt,
        first_fit,
        fine_tuning,
        cache,
        classes,
        head,
        growth,
        crowds,
        audit,
        page,
        video,
        detection,
        startup,
    )
}
SETTINGS = {
    "backbone": "as for build_compnet, or a .keras file",
    "weights": "download the backbone's",
    "policy": "such as mixed_float16",
    "size": "of the images, in pixels",
    "classes": "of the model",
    "many_classes": "for the part `classes`",
    "images": "for adapt; the smaller count in `growth`, and the larger number of frames in `audit` and `video`",
    "few": "images for the epochs",
    "boxes": "the smaller number in `crowds`; explain_boxes takes 2,000",
    "doubts": "for the part `page`",
    "frames": "for the part `detection`, a folder with labelled frames in train/ and test/; drawn ones by default",
    "rounds": "of which the best counts",
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, default=Path("measured"), help="where finished parts are kept")
    for name, default in dataclasses.asdict(Setup()).items():
        kind = {"action": argparse.BooleanOptionalAction} if isinstance(default, bool) else {"type": type(default)}
        parser.add_argument(f"--{name.replace('_', '-')}", default=default, help=SETTINGS[name], **kind)
    given = parser.parse_args(argv)
    # Times do not carry over to another machine.
    steps, setup = Steps(given.out / platform.node()), Setup(**{name: getattr(given, name) for name in SETTINGS})
    print(f"Keras {keras.__version__} on {keras.backend.backend()}, {os.cpu_count()} cores, {platform.machine()}\n")
    print_tables(row for name in given.parts for row in steps(PARTS[name], setup))


if __name__ == "__main__":
    main()
