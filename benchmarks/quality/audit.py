"""The audit on a folder of graded labels: the mistakes that it finds, the grades that it fills in, and its cost."""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from measuring import RESNET_18, in_new_process, print_machine, print_table

from keras_compnet import data, evaluation

PLANTED = 0.03


def audit(annotations, options):
    backbone = keras.saving.load_model(options.backbone) if options.backbone.endswith(".keras") else options.backbone
    with tempfile.TemporaryDirectory() as out:
        return evaluation.audit_boxes(annotations, out, backbone=backbone, seed=options.seed, verbose=0)


def changed(annotations, change):
    """With `change(frame, row, box)` in place of each box."""
    frames = enumerate(annotations.listed)
    return annotations.of([x._replace(boxes=[change(at, *one) for one in enumerate(x.boxes)]) for at, x in frames])


def mistakes(options):
    annotations, rng, planted = data.read_boxes(options.folder, split="all"), np.random.default_rng(options.seed), {}

    def spoil(frame, row, box):
        kind = rng.choice(["class", "grade", "box", ""], p=[PLANTED] * 3 + [1 - 3 * PLANTED])
        if box.ignored or not kind or (kind == "grade" and box.grade not in (0, 2)):
            return box
        planted[frame, row] = kind
        if kind == "class":
            return box._replace(label=str(rng.choice([name for name in annotations.class_names if name != box.label])))
        if kind == "grade":
            return box._replace(grade=2 - box.grade)
        step = rng.uniform(0.25, 0.45) * np.exp(2j * np.pi * rng.random())
        shift = np.subtract(box.box[2:], box.box[:2]) * (step.real, step.imag)
        return box._replace(box=tuple((box.box + np.tile(shift, 2)).tolist()))

    review, rows = audit(changed(annotations, spoil), options), []
    for kind in ("class", "grade", "box"):
        order = np.argsort([-(row[f"{kind}_doubt"] or 0) for row in review.rows])
        wrong = np.array([planted.get(review.places[at]) == kind for at in order])
        rows.append([kind, int(wrong.sum()), 100 * wrong[: len(wrong) // 10].sum() / max(wrong.sum(), 1)])
    print_table(["Mistake", "Planted", "In the most doubted tenth, %"], rows, 1)


def agreement(options):
    annotations = data.read_boxes(options.folder, split="all")
    review = audit(changed(annotations, lambda frame, row, box: box._replace(grade=-1)), options)
    for row, (frame, box) in zip(review.rows, review.places, strict=True):
        row["grade"] = annotations.listed[frame].boxes[box].grade
    rows = []
    for split in sorted({row["split"] for row in review.rows}):
        graded = [row for row in review.rows if row["split"] == split and row["grade"] in (0, 1, 2)]
        said = np.array(
            [(x["grade"] > 0, x["model_grade"] > 0, x["box_overlap"] > review.thresholds[0]) for x in graded]
        )
        rows.append([split or "all", len(graded), *100 * (said[:, 1:] == said[:, :1]).mean(axis=0)])
    print_table(["Split", "Graded boxes", "Audit agrees, %", "Box overlap agrees, %"], rows, 1)


def timed(options, copies):
    with tempfile.TemporaryDirectory() as folder:
        for copy in range(copies):
            shutil.copytree(options.folder.resolve(), Path(folder, str(copy)), copy_function=os.symlink)
        start = time.perf_counter()
        return len(audit(folder, options).annotations), time.perf_counter() - start


def growth(options):
    ((few, took), peak), ((many, longer), higher) = (in_new_process(timed, options, copies) for copies in (1, 10))
    print_machine()
    print_table(
        ["Frames", "Time", "Peak memory", "Peak GiB"], [[f"{few} to {many}", longer / took, higher / peak, higher]]
    )


def main(argv=None):
    parts = {part.__name__: part for part in (mistakes, agreement, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=list(parts))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backbone", default=RESNET_18, help="as for build_compnet, or a .keras file")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    parts[options.what](options)


if __name__ == "__main__":
    main()
