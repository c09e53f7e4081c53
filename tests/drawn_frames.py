"""Drawn frames, and their crops as `data.from_boxes` would give them, without TensorFlow."""

import keras
import numpy as np

from keras_compnet._inputs.image_files import crop_image
from keras_compnet.data.instances import InstanceSampler
from keras_compnet.structures.letterbox import resize
from keras_compnet.synthetic.frames import draw_frame

SIDE = 40


def drawn_frames(seed, count, objects=2, size=(56, 112)):
    rng = np.random.default_rng(seed)
    return [draw_frame(rng, objects, size, SIDE, classes=3) for _ in range(count)]


def crops_of(image, boxes):
    return np.stack([resize(crop_image(image, box), (32, 32)) for box in boxes])


class Crops(keras.utils.PyDataset):
    def __init__(self, frames):
        super().__init__()
        sampler = InstanceSampler(3, 0)
        for number, one in enumerate(frames):
            grades = (one.cover > 0.03).astype(int)
            sampler.add(number, one.image, one.boxes, np.where(grades, -1, one.labels), grades, grades >= 0)
        self.class_names, self.instance_bank = ["a", "b", "c"], sampler.bank((), np.arange(3))
        self.images = np.concatenate([crops_of(one.image, one.boxes[one.cover <= 0.03]) for one in frames])
        self.labels = np.concatenate([one.labels[one.cover <= 0.03] for one in frames])

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.images, self.labels
