"""Outlines and order on drawn frames, whose truth is known; and the memory that reading frames takes."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
from measuring import RESNET_18, build, in_new_process, print_table
from PIL import Image

from keras_compnet import data
from keras_compnet.synthetic.frames import draw_frame, save_frames


def iou(first, second):
    return (first & second).sum() / max((first | second).sum(), 1)


def pairs(rng, side, low, high, count):
    """Two objects placed at random, until `count` have that share of the farther one hidden."""
    while count:
        frame = draw_frame(rng, 2, (2 * side, 2 * side), side)
        if low <= frame.cover[0] <= high:
            count -= 1
            yield frame


def trained(args, rng):
    with tempfile.TemporaryDirectory() as folder:
        frames = (draw_frame(rng, 3, (2 * args.side, 4 * args.side), args.side) for _ in range(args.frames))
        boxes = data.from_boxes(save_frames(frames, Path(folder)), image_size=(args.size, args.size))
    model = build(args.backbone, args.size, class_names=boxes.class_names, seed=args.seed)
    model.adapt(boxes.train, verbose=0)
    return model


def drawn(args):
    rng = np.random.default_rng(args.seed)
    model, rows = trained(args, rng), []
    for title, cover in {"40-60%": (0.4, 0.6), "any, from 5%": (0.05, 1)}.items():
        scores = []
        for frame in pairs(rng, args.side, *cover, args.pairs):
            # In either order, so that a box's place in the list tells nothing.
            order = rng.permutation(2)
            found, (far, near) = model.explain_boxes(frame.image, frame.boxes[order]), np.argsort(order)
            masks = iou(found.amodal_masks[far], frame.outlines[0]), iou(found.hidden_masks[far], frame.hidden[0])
            ordered = found.occluded_by[far] == near and found.occluded_by[near] == -1
            error = abs(found.occluded_fraction[far] - frame.cover[0])
            scores.append([*masks, ordered, error, found.labels[far] == frame.labels[0]])
        rows.append([title, *np.mean(scores, axis=0)])
    print_table(["Cover", "Amodal IoU", "Hidden IoU", "Order right", "Error of the share", "Class right"], rows, 3)


def one_epoch(folder):
    return sum(len(labels) for _, labels in data.from_boxes(folder).train)


def memory(args):
    frames, rows = [draw_frame(np.random.default_rng(seed), 2, (360, 640), 120) for seed in range(20)], []
    for count in args.counts:
        with tempfile.TemporaryDirectory() as folder:
            for number in range(count):
                frame, path = frames[number % 20], Path(folder, f"{number}.jpg")
                Image.fromarray(frame.image).save(path) if number < 20 else os.link(
                    path.with_stem(f"{number % 20}"), path
                )
                shares = np.hstack(
                    [(frame.boxes[:, :2] + frame.boxes[:, 2:]) / 2, frame.boxes[:, 2:] - frame.boxes[:, :2]]
                )
                np.savetxt(path.with_suffix(".txt"), np.c_[frame.labels, shares / (640, 360, 640, 360)], "%g")
            rows.append([count, *in_new_process(one_epoch, folder)])
    print_table(["Frames", "Boxes", "Peak, GiB", "Ratio"], [[*row, row[2] / rows[0][2]] for row in rows], 3)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("what", choices=["drawn", "memory"])
    add("--backbone", default=RESNET_18, help="as for build_compnet, or a .keras file")
    add("--size", type=int, default=224, help="of the model's input")
    add("--side", type=int, default=96, help="of an object")
    add("--frames", type=int, default=120, help="to train on")
    add("--pairs", type=int, default=200, help="to test on, for each row")
    add("--counts", type=int, nargs="+", default=[1000, 10000], help="of frames, for memory")
    add("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    {"drawn": drawn, "memory": memory}[args.what](args)


if __name__ == "__main__":
    main()
