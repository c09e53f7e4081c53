"""Counts the identity switches of `predict`'s tracker, when it is given visible boxes and when it is given whole ones.

Every box is made from a known object, so no detector's misses enter the count, and all rows track the same objects.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from steps import RESNET_18, Row, build, print_tables
from trackers.eval import compute_clear_metrics, compute_identity_metrics

from keras_compnet import CompNet, data
from keras_compnet.structures import geometry
from keras_compnet.synthetic.frames import draw_frame, save_frames
from keras_compnet.synthetic.objects import cut_out, draw_background
from keras_compnet.video.tracking import Tracker

SIZE, SIDE, OBJECTS, RATE = (128, 320), 64, 6, 10
MIN_VISIBLE = 0.15  # Below this share an object gets no box.
JITTER = 0.03  # of a box's sides; a detector's edges are not exact
REPEATS = 10
VISIBLE, WHOLE, ESTIMATED = "Visible boxes", "True whole boxes", "Whole boxes that the model estimates"


class Seen(NamedTuple):
    image: np.ndarray | None
    ids: np.ndarray
    boxes: dict[str, np.ndarray]  # by kind


def drawn_clip(seed: int, length: int) -> Iterator[Seen]:
    """Vehicles that drive left or right at steady speeds, and pass each other near the middle of the clip."""
    rng = np.random.default_rng(seed)
    background = Image.fromarray(draw_background(max(SIZE), rng)).resize(SIZE[::-1])
    pieces = [cut_out(label, round(SIDE * rng.uniform(0.8, 1.2)), rng) for label in rng.integers(6, size=OBJECTS)]
    middles = rng.uniform((40, 0), np.subtract(SIZE[::-1], (SIDE + 40, SIDE)), (OBJECTS, 2))
    speeds = rng.uniform((-4, -0.3), (4, 0.3), (OBJECTS, 2))
    for time in range(length):
        canvas, owners, areas = background.copy(), Image.new("L", SIZE[::-1]), []
        corners = [*map(tuple, (middles + speeds * (time - length / 2)).round().astype(int).tolist())]
        for number, (piece, corner) in enumerate(zip(pieces, corners, strict=True), 1):
            outline = piece.getchannel("A").point(lambda alpha: 255 * (alpha > 127))
            canvas.paste(piece, corner, piece)
            owners.paste(number, corner, outline)
            areas.append(np.count_nonzero(outline))
        masks = np.asarray(owners) == np.arange(1, OBJECTS + 1)[:, None, None]
        ids = np.flatnonzero(masks.sum(axis=(1, 2)) >= MIN_VISIBLE * np.array(areas))
        whole = np.hstack([corners, np.add(corners, [piece.size for piece in pieces])])
        yield _seen(np.asarray(canvas), ids, masks[ids], whole[ids], rng)


def labelled_clip(folder: Path, seed: int) -> Iterator[Seen]:
    """MOT has only whole boxes. What is visible of one is taken to be what no box that reaches lower covers."""
    rng = np.random.default_rng(seed)
    for frame in data.read_boxes(folder, split="all"):
        owners, boxes = np.full(frame.image.shape[:2], -1), frame.boxes.round().clip(0).astype(int)
        for row in np.argsort(frame.boxes[:, 3]):
            owners[boxes[row, 1] : boxes[row, 3], boxes[row, 0] : boxes[row, 2]] = row
        masks = owners == np.arange(len(boxes))[:, None, None]
        kept = ~frame.ignored & (masks.sum(axis=(1, 2)) >= MIN_VISIBLE * geometry.area(frame.boxes))
        yield _seen(frame.image, frame.track_ids[kept], masks[kept], frame.boxes[kept], rng)


def _seen(image: np.ndarray, ids: np.ndarray, masks: np.ndarray, whole: np.ndarray, rng: np.random.Generator) -> Seen:
    visible, noise = np.reshape([*map(geometry.extent, masks)], (-1, 4)), rng.normal(0, JITTER, (len(ids), 4))
    kinds = {VISIBLE: visible, WHOLE: geometry.intersection(whole, geometry.bounds(image))}
    return Seen(image, ids, {kind: geometry.grown(boxes.astype(float), noise) for kind, boxes in kinds.items()})


def scores(clip: Sequence[Seen], kind: str, rate: float) -> list[float]:
    """The number of identity switches, and IDF1."""
    tracker = Tracker(rate)
    tracks = [tracker.update(frame.boxes[kind], time / rate) for time, frame in enumerate(clip)]
    same = [np.eye(len(ids))[:, ids >= 0] for ids in tracks]
    lists = [frame.ids for frame in clip], [ids[ids >= 0] for ids in tracks], same
    return [compute_clear_metrics(*lists)["IDSW"], compute_identity_metrics(*lists)["IDF1"]]


def compared(title: str, clips: Sequence[Sequence[Seen]], rate: float) -> Iterator[Row]:
    found = {kind: np.array([scores(clip, kind, rate) for clip in clips]) for kind in clips[0][0].boxes}
    for kind, (switches, idf1) in ((kind, values.T) for kind, values in found.items()):
        change = switches - found[VISIBLE][:, 0]
        error = f" ± {1.96 * change.std(ddof=1) / np.sqrt(len(clips)):.1f}" if len(clips) > 1 else ""
        cells = {"The tracker is given": kind, "Switches in a clip": f"{switches.mean():.1f}"}
        cells |= {"Change": f"{change.mean():+.1f}{error}" * (kind != VISIBLE), "IDF1": f"{100 * idf1.mean():.1f}"}
        yield title, cells


def trained(backbone: str, size: int, frames: int) -> CompNet:
    rng = np.random.default_rng(2**20)
    with tempfile.TemporaryDirectory() as folder:
        labels = save_frames((draw_frame(rng, 3, SIZE, SIDE) for _ in range(frames)), Path(folder), masks=True)
        boxes = data.from_boxes(labels, image_size=(size, size))
    model = build(backbone, size, class_names=boxes.class_names)
    model.adapt(boxes.train, verbose=0)
    return model


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--backbone", default=RESNET_18, help="as for build_compnet, or a .keras file")
    parser.add_argument("--size", type=int, default=64, help="of the model's images, in pixels")
    parser.add_argument("--train-frames", type=int, default=100, help="0 leaves the model out")
    parser.add_argument("--clips", type=int, default=30, help="the number of drawn clips")
    parser.add_argument("--length", type=int, default=40, help="frames in a drawn clip")
    parser.add_argument("--mot", type=Path, metavar="FOLDER", help="a MOT sequence with its gt.txt")
    parser.add_argument("--mot-fps", type=float, default=30, help="its frames a second")
    given = parser.parse_args(argv)
    clips = [list(drawn_clip(seed, given.length)) for seed in range(given.clips)]
    if given.train_frames:
        model = trained(given.backbone, given.size, given.train_frames)
        for image, _, boxes in (frame for clip in clips for frame in clip):
            boxes[ESTIMATED] = model.explain_boxes(image, boxes[VISIBLE], visible_only=True).amodal_boxes
    rows = list(compared(f"{given.clips} drawn clips", clips, RATE))
    if given.mot:
        # The images are not needed any more, and a real sequence is long.
        repeats = [[one._replace(image=None) for one in labelled_clip(given.mot, seed)] for seed in range(REPEATS)]
        rows += compared(f"{given.mot.name}, with {REPEATS} draws of the jitter", repeats, given.mot_fps)
    print_tables(rows)


if __name__ == "__main__":
    main()
