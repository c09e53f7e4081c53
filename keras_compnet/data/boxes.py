"""Datasets from frames with boxes."""

import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from keras_compnet._core import checks
from keras_compnet._core.types import AnyPath
from keras_compnet._inputs.class_order import composed
from keras_compnet._inputs.image_files import crop_image
from keras_compnet.data.spelling import check_spelling
from keras_compnet.data.splits import Options, Splits, Spool, progress, split_spool
from keras_compnet.frames.instances import InstanceBank, LabelledFrame
from keras_compnet.frames.sampling import InstanceSampler, frame_odds
from keras_compnet.labels import tracks
from keras_compnet.labels.annotations import Annotations, read_boxes, stream
from keras_compnet.labels.formats.listed import ListedBox, ListedFrame
from keras_compnet.labels.formats.pairing import Pairing
from keras_compnet.labels.frames import load_frame
from keras_compnet.structures import geometry
from keras_compnet.structures.batches import Batch
from keras_compnet.structures.frames import UNGRADED, Frame

REASONS = ("crowd", "ignore", "other class", "occluded", "tiny", "broken")
_MAX_CROPS_RESIZED_AHEAD, _MIN_GROUPS, _MAX_FRAMES = 64, 5, 4096
# An occluded box gives no crop, but joins the sample of the frames.
_USED_REASONS = {"", "occluded"}


@dataclass(frozen=True)
class BoxSplits(Splits):
    """`Splits`, whose `train` also brings `fit` a sample of the frames around its boxes."""

    left_out: dict[str, int]  # boxes, by the first of these reasons: crowd, ignore, other class, occluded, tiny, broken


def _load(listed: ListedFrame, image_of: Pairing) -> Frame:
    return load_frame(listed, image_of(listed))


class _Cropper:
    def __init__(
        self, annotations: Annotations, options: Options, grades: Iterable[int], min_size: int, visible_only: bool
    ) -> None:
        self.annotations, self.options, self.min_size = annotations, options, checks.count("min_size", min_size)
        self.grades = {checks.count("grades", grade, 0) for grade in grades}
        self.names = options.class_names or sorted(set(map(composed, annotations.class_names)))
        self.numbers = {composed(name): number for number, name in enumerate(self.names)}
        self.left_out, self.groups = Counter[str](), tracks.groups(annotations.listed, _MIN_GROUPS)
        self.sampler = InstanceSampler(max(len(self.names), 1), options.seed, visible_only)
        self.used: dict[int, tuple] = {}  # for each frame that was opened, its fields of a `LabelledFrame`

    def reason(self, box: ListedBox) -> str:
        if box.ignored or composed(box.label) not in self.numbers:
            return box.ignored or "other class"
        return "" if (0 if box.grade == UNGRADED else box.grade) in self.grades else "occluded"

    def cut(self, index: int, frame: Frame) -> tuple[Frame, np.ndarray, int, Iterator[Batch]]:
        """The frame, each box's class number or -1 if it is unused, the number of crops, and the crops."""
        labels, crops = np.full(len(frame.boxes), -1), []
        for row, listed in enumerate(self.annotations.listed[index].boxes):
            crop, reason = crop_image(frame.image, frame.boxes[row].tolist()), self.reason(listed)
            if reason in _USED_REASONS and min(crop.shape[:2]) >= self.min_size:
                labels[row] = self.numbers[composed(listed.label)]
                crops += [] if reason else [(crop, labels[row], self.groups[index][row])]
        examples = itertools.starmap(self.options.example, crops)
        # Only the first crops are resized now, since all those of a crowded frame would not fit in memory together.
        resized = list(itertools.islice(examples, _MAX_CROPS_RESIZED_AHEAD))
        return frame, labels, len(crops), itertools.chain(resized, examples)

    def examples(self, skip_broken: bool) -> Iterator[Batch]:
        reasons = [[self.reason(box) for box in frame.boxes] for frame in self.annotations.listed]
        self.left_out.update(reason for frame in reasons for reason in frame)
        wanted = [index for index, frame in enumerate(reasons) if _USED_REASONS.intersection(frame)]
        for index, found in progress(stream(self.annotations, wanted, self.cut, skip_broken), len(wanted)):
            if found is None:
                self.left_out["broken"] += reasons[index].count("")
                continue
            frame, labels, count, crops = found
            self.left_out["tiny"] += reasons[index].count("") - count
            self.sampler.add(self.groups[index], frame, labels)
            bounds = geometry.bounds(frame.image)
            sizes = geometry.size(geometry.intersection(frame.boxes, bounds))
            self.used[index] = str(frame.path), labels, sizes, geometry.size(bounds)
            yield from crops

    def bank(self, held_out: Collection[int], classes: np.ndarray) -> InstanceBank:
        """The sample of the objects, and that of the frames, which favours those with rare classes."""
        frames, places = [], np.full(len(self.names) + 1, -1)
        places[classes] = np.arange(len(classes))
        for index, groups in enumerate(self.groups):
            path, labels, *sizes = self.used.get(index, ("", np.full(len(groups), -1), np.zeros(len(groups)), 1))
            kept = np.where([group in held_out for group in groups], -1, places[labels]).astype(int)
            if (kept >= 0).any() or not any(group in held_out for group in groups):
                load = functools.partial(_load, self.annotations.listed[index], self.annotations.image_of)
                frames.append(LabelledFrame(load, path, kept, sizes[0], sizes[1], self.sampler.visible_only))
        if len(frames) > _MAX_FRAMES:
            rng = np.random.default_rng(self.options.seed)
            frames = [frames[row] for row in np.sort(rng.choice(len(frames), _MAX_FRAMES, False, frame_odds(frames)))]
        return self.sampler.bank(held_out, classes)._replace(frames=frames)


def from_boxes(
    path: AnyPath | Annotations,
    images: AnyPath | None = None,
    *,
    image_size: Sequence[int] = (224, 224),
    keep_aspect: bool = False,
    batch_size: int = 32,
    validation_split: float = 0.0,
    class_names: Sequence[str] | None = None,
    seed: int = 0,
    skip_broken: bool = False,
    grades: Iterable[int] = (0,),
    min_size: int = 12,
    visible_only: bool | None = None,
) -> BoxSplits:
    """Load the boxes of labelled frames as crops. Each frame is decoded once, and the crops wait on disk.

    Args:
        path, images: As for `read_boxes`; or what it returned.
        class_names: The classes to keep, in the order of their numbers. By default all that have a box to train on.
        grades: The occlusion grades that give crops, as do boxes without one. The box head learns from all grades.
        min_size: A box needs this many pixels of the frame, both down and across.
        visible_only: Whether the boxes hold only what can be seen. By default they do, but for KITTI and MOT.
        image_size, keep_aspect, batch_size, validation_split, seed, skip_broken: As for `from_folder`.

    Returns:
        `BoxSplits`: the `Splits`, with each photo and each track on one side, and the counts `left_out`.

    >>> boxes = from_boxes("frames/instances.json", image_size=(32, 32))
    >>> boxes.class_names, boxes.left_out["tiny"]
    (['boat', 'bus', 'car'], 0)
    """
    options = Options(image_size, batch_size, validation_split, class_names, seed, keep_aspect)
    annotations = path if isinstance(path, Annotations) else read_boxes(path, images, class_names=class_names)
    for frame in annotations.listed:
        if unnamed := [box.id for box in frame.boxes if not box.label and not box.ignored]:
            raise ValueError(f"{frame.source}: box {unnamed[0]} of {frame.names[0]} has no label. Fill it in.")
    if class_names is None:
        check_spelling((box.label, f"{frame.source}: ") for frame in annotations.listed for box in frame.boxes)
    kind = annotations.visible_only if visible_only is None else visible_only
    cropper = _Cropper(annotations, options, grades, min_size, kind)
    spool = Spool(cropper.examples(skip_broken), options.image_size)
    left_out = {reason: cropper.left_out[reason] for reason in REASONS}
    if not len(spool.labels):
        raise ValueError(
            f"No box is left to use in {annotations.layout.root}. Left out: {left_out}. The classes there are "
            f"{annotations.class_names[:20]}."
        )
    # Unless the user named it, a class with no box left is dropped, since `fit` could not learn it.
    kept = np.arange(len(cropper.names)) if class_names else np.unique(spool.labels)
    spool.labels = np.searchsorted(kept, spool.labels).astype("int32")
    splits, held_out = split_spool(spool, [cropper.names[label] for label in kept], options, memory=0)
    # The sample is an attribute, so that the elements stay the images and labels that any Keras model takes.
    splits.train.instance_bank = cropper.bank(held_out, kept)
    splits.all.instance_bank = cropper.bank((), kept)
    return BoxSplits(**vars(splits), left_out=left_out)
