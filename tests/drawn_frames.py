"""Drawn frames, and their crops as `data.from_boxes` would give them, without TensorFlow."""

from pathlib import Path

import keras
import numpy as np

from keras_compnet._inputs.image_files import crop_image
from keras_compnet.frames.sampling import InstanceSampler
from keras_compnet.structures.frames import Frame
from keras_compnet.structures.letterbox import resize
from keras_compnet.synthetic.frames import draw_frame

SIDE = 40


def drawn_frames(seed, count, objects=2, size=(56, 112)):
    rng = np.random.default_rng(seed)
    return [draw_frame(rng, objects, size, SIDE, classes=3) for _ in range(count)]


def crops_of(image, boxes):
    return np.stack([resize(crop_image(image, box), (32, 32)) for box in boxes])


def iou(first, second):
    return (first & second).sum() / max((first | second).sum(), 1)


def labelled(image, boxes, grades, masks=()):
    decoders = {row: mask.copy for row, mask in enumerate(masks)}
    return Frame(
        Path(), image, boxes, [], [], np.broadcast_to(grades, len(boxes)), np.zeros(len(boxes), bool), decoders
    )


def bank_of(frames, graded=True, masks=False):
    sampler = InstanceSampler(3, 0, False)
    for number, one in enumerate(frames):
        grades, visible = (one.cover > 0.03).astype(int) if graded else -1, one.outlines & ~one.hidden if masks else ()
        sampler.add(number, labelled(one.image, one.boxes, grades, visible), one.labels)
    return sampler.bank((), np.arange(3))


class Crops(keras.utils.PyDataset):
    def __init__(self, frames):
        super().__init__()
        self.class_names, self.instance_bank = ["a", "b", "c"], bank_of(frames)
        self.images = np.concatenate([crops_of(one.image, one.boxes[one.cover <= 0.03]) for one in frames])
        self.labels = np.concatenate([one.labels[one.cover <= 0.03] for one in frames])

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.images, self.labels
