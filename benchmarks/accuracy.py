"""Prints the tables of docs/results.md for the folders that are given. If it is stopped, run it again, and it goes on.

A folder of crops holds train/CLASS/*, test/CLASS/* and any really occluded images in occluded*/CLASS/*.
A folder of frames holds train/ and test/, each with labels that `read_boxes` reads, and with occlusion grades.
A folder of masks holds train/ and test/, each with images/ and a COCO file instances.json of whole boxes. Its
entries may have `segmentation`, `visible_bbox`, `truncated`, and `amodal_segmentation` with `hidden_share`.
It also serves as a folder of crops.

@FILE stands for the options in that file. Those of all tables are in benchmarks/results.txt.
"""

import argparse
import dataclasses
import shlex
from collections.abc import Iterator
from pathlib import Path

from quality import ablations, audit, backbones, crops, detection, epochs, frames, masks, options, paper, training
from quality.protocol import Protocol
from steps import Row, Steps, print_tables

TABLES = {
    "crops": "a frozen CompNet against a pooled head, frozen and fine-tuned",
    "fine-tune": "the same, and a fine-tuned CompNet",
    "gains": "crops, for what the epochs add to adapt",
    "light": "crops, under other light",
    "int8": "crops, in LiteRT with int8 weights",
    "backbones": "crops, with each of --compare",
    "paper": "crops, for the paper's table on VGG16",
    "ablations": "crops, with one setting changed at a time",
    "options": "crops, for added classes, known masks, awkward crops and rejection",
    "training": "crops, for a random start and for more images",
    "frames": "the hidden share against people's grades",
    "masks": "masks, learnt from whole boxes",
    "visible-masks": "masks, learnt from visible boxes with and without their masks",
    "detection": "masks, for the detector beside its baseline",
    "audit": "labels with grades, such as the test/ of a folder of frames",
}
SETTINGS = {
    "backbone": "as for build_compnet, or a .keras file",
    "size": "of the images, in pixels",
    "seed": "of the models and the occluders",
    "epochs": "of fit with a frozen backbone",
    "copies": "occluded test images for each kind and level",
    "baseline_steps": "of fine-tuning the pooled network",
    "tuning_steps": "of fine-tuning the CompNet, rounded down to whole epochs",
    "occluders": "a folder of textures and cut-outs for the test; drawn ones if there is none",
    "baseline_occluders": "another, for the pooled network to train on",
}


def folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text).resolve()


def rows(given: argparse.Namespace) -> Iterator[Row]:
    steps, protocol = Steps(given.out), Protocol(**{name: getattr(given, name) for name in SETTINGS})
    classes = {folder(home): names for home, *names in given.classes}
    for home in dict.fromkeys(given.crops + given.fine_tune):
        tuned_seeds = given.tuned_seeds if home in given.fine_tune else 0
        yield from crops.rows(steps, protocol, home, given.seeds, given.baseline_seeds, tuned_seeds)
    for home in given.backbones:
        yield from backbones.rows(steps, protocol, home, given.compare)
    for table in (
        paper.paper,
        ablations.ablations,
        options.options,
        training.training,
        epochs.light,
        epochs.int8,
    ):
        for home in getattr(given, table.__name__):
            yield from steps(table, protocol, home)
    for home in given.gains:
        yield from steps(epochs.gains, dataclasses.replace(protocol, size=given.gains_size or given.size), home)
    for home in given.frames:
        yield from steps(frames.frames, protocol, home, classes.get(home))
    for homes, ways in (given.masks, [masks.WHOLE_BOXES]), (given.visible_masks, masks.VISIBLE):
        for home in homes:
            for way in ways:
                yield from steps(masks.masks, protocol, home, classes.get(home), way)
    for home in given.detection:
        yield from steps(detection.detection, protocol, home, classes.get(home), given.stock)
    for home in given.audit:
        yield from steps(audit.mistakes, protocol, home) + steps(audit.agreement, protocol, home, given.predictions)
        for predictions in dict.fromkeys([given.predictions, None]):
            yield from steps(audit.missing, protocol, home, predictions)


def main(argv: list[str] | None = None) -> None:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=style, fromfile_prefix_chars="@")
    parser.convert_arg_line_to_args = lambda line: shlex.split(line, comments=True)
    for name, text in TABLES.items():
        parser.add_argument(f"--{name}", type=folder, nargs="+", default=[], metavar="FOLDER", help=text)
    add = parser.add_argument_group("settings").add_argument
    add("--out", type=Path, default=Path("measured"), help="where finished steps are kept (default: %(default)s)")
    add("--seeds", type=int, default=1, help="for --crops, the number of frozen CompNets (default: %(default)s)")
    add("--baseline-seeds", type=int, default=1, help="that of fine-tuned pooled networks, or 0 (default: %(default)s)")
    add("--tuned-seeds", type=int, default=1, help="for --fine-tune, that of tuned CompNets (default: %(default)s)")
    add("--stock", type=Path, nargs="+", default=[], metavar="FILE", help="for --detection, from stock_detector.py")
    add("--predictions", type=Path, metavar="PATH", help="for --audit, another detector's boxes on its frames")
    add("--gains-size", type=int, help="for --gains, in place of --size, since it takes thousands of images")
    add("--compare", nargs="+", default=backbones.BACKBONES, metavar="BACKBONE", help="for --backbones")
    only = "a folder of frames or masks, and the classes to learn there; may be repeated"
    add("--classes", nargs="+", action="append", default=[], metavar=("FOLDER", "CLASS"), help=only)
    for name, default in dataclasses.asdict(Protocol()).items():
        kind, text = folder if default is None else type(default), f"{SETTINGS[name]} (default: %(default)s)"
        add(f"--{name.replace('_', '-')}", type=kind, default=default, help=text)
    given = parser.parse_args(argv)
    if not any(getattr(given, name.replace("-", "_")) for name in TABLES):
        parser.error("Give a folder for at least one table, such as --crops FOLDER.")
    for home, *_ in given.classes:
        if Path(home).resolve() not in given.frames + given.masks + given.visible_masks + given.detection:
            parser.error(f"--classes names {home}, which is not a folder of frames or masks for any table.")
    print_tables(rows(given))


if __name__ == "__main__":
    main()
