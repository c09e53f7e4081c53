"""Compare a fine-tuned CompNet with `adapt` alone and with a fine-tuned pooled network; print Markdown tables.

FOLDER holds train/CLASS/*, test/CLASS/* and, optionally, really occluded images in occluded*/CLASS/*.
"""

import argparse
import math
from pathlib import Path

import keras
import numpy as np
from accuracy import load, print_table
from measuring import RESNET_18, build, seconds

from keras_compnet.evaluation import compare, fine_tuned_baseline
from keras_compnet.occlusion import KINDS

ADAPTED, BASELINE, TUNED = "CompNet, `adapt`", "Pooled head, fine-tuned", "CompNet, fine-tuned"
SOLID, DIFFUSE = KINDS[:4], KINDS[4:]


def train(args, images, labels, classes):
    """The models, and the time that each took."""
    keras.utils.set_random_seed(args.seed)
    options = {"num_classes": classes, "seed": args.seed}
    models = {ADAPTED: build(args.backbone, args.size, **options)}

    def baseline():
        given = {"steps": args.baseline_steps, "occluders": args.baseline_occluders, "seed": args.seed}
        models[BASELINE] = fine_tuned_baseline(models[ADAPTED], images, labels, verbose=0, **given)

    def tuned():
        models[TUNED] = model = build(args.backbone, args.size, trainable_backbone=True, **options)
        model.compile()
        model.fit(images, labels, epochs=max(1, args.steps // math.ceil(len(labels) / 32)), verbose=0)

    runs = {ADAPTED: lambda: models[ADAPTED].adapt(images, labels, verbose=0), TUNED: tuned, BASELINE: baseline}
    return models, {name: seconds(run) for name, run in runs.items()}


def print_tables(reports, took):
    cells = {"Clean": ("clean", None), "Solid": (None, SOLID), "Fence, foliage": (None, DIFFUSE)}
    cells |= {f"Really {level}": (level, "real") for level in reports[TUNED].real_levels}
    times = {id(report): took[name] / took[BASELINE] for name, report in reports.items()}
    accuracies = {title: lambda report, cell=cell: report.accuracy(*cell) for title, cell in cells.items()}
    print_table("Accuracy (%)", reports, accuracies | {"Training time": lambda report: times[id(report)]})
    gains = {title: lambda other, cell=cell: reports[TUNED].gain_over(other, *cell) for title, cell in cells.items()}
    print_table(f"Gain of {TUNED} over (points)", {name: reports[name] for name in (ADAPTED, BASELINE)}, gains)

    def auroc(kinds):
        return lambda report: float(np.mean([report.localisation_at("L2", kind).auroc for kind in kinds]))

    maps = {"AUROC, solid": auroc(SOLID), "Fence, foliage": auroc(DIFFUSE)}
    maps["IoU"] = lambda report: report.localisation_at("L2").iou
    maps["Clean crop marked"] = lambda report: f"{report.clean_marked:.1%}"
    print_table("The map at 40-60% cover", {name: reports[name] for name in (ADAPTED, TUNED)}, maps)
    print_table("Expected calibration error", reports, {"Occluded": lambda report: report.calibration_error()})


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--backbone", default=RESNET_18, help="as for build_compnet, or a .keras file")
    add("--size", type=int, default=224)
    add("--seed", type=int, default=0)
    add("--steps", type=int, default=300, help="of the CompNet, rounded down to whole epochs")
    add("--baseline-steps", type=int, default=300)
    add("--copies", type=int, default=9, help="occluded copies of each test image")
    add("--occluders", type=Path, nargs="+", help="textures and cut-outs for the test (default: drawn)")
    add("--baseline-occluders", type=Path, nargs="+", help="other ones, for the pooled network to train on")
    args = parser.parse_args(argv)
    (images, labels), names = load(args.folder / "train", args.size)
    test, _ = load(args.folder / "test", args.size, names)
    real = {folder.name: load(folder, args.size, names)[0] for folder in sorted(args.folder.glob("occluded*/"))}
    models, took = train(args, images, labels, len(names))
    options = {"occluders": args.occluders, "occluded": real, "copies": args.copies, "seed": args.seed}
    print_tables(compare(models, *test, **options), took)


if __name__ == "__main__":
    main()
