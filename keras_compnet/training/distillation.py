"""Feature distillation: a backbone learns to give, for an occluded image, the features of the clean one."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import math
from keras_compnet._core.types import Tensor
from keras_compnet.backbones.caching import features_of
from keras_compnet.backbones.extractor import copy_extractor
from keras_compnet.inference.network import Network, Outputs
from keras_compnet.occlusion.batched import BatchOccluder
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.structures.letterbox import extents_of

TERMS = ("restoration_loss", "cell_loss")
# What is wholly hidden cannot be known, so it counts for less.
_HIDDEN_WEIGHT = 0.5
_WARM_UP_SHARE, _OPEN_ENDED_WARM_UP, _MIN_MULTIPLIER = 0.1, 30, 0.01
# Adam's steps have one length whatever the weights' size, so a backbone with smaller weights than this goes slower.
_FULL_RATE_STD = 0.24


def restoration_error(features: Sequence[Tensor], targets: Sequence[Tensor], masks: Tensor) -> Tensor:
    """For each image, the squared error over the target's variance, summed over feature layers."""
    total = 0.0
    for found, target in zip(features, targets, strict=True):
        weights = 1 - (1 - _HIDDEN_WEIGHT) * math.resize(masks, target.shape[1:3], math.area_matrix)
        errors = ops.sum(weights * ops.mean(ops.square(found - target), axis=-1), (1, 2)) / ops.sum(weights, (1, 2))
        total = total + errors / ops.maximum(ops.var(target, axis=(1, 2, 3)), 1e-12)
    return total


def top_multiplier(extractor: keras.Model) -> float:
    sizes = [
        to_numpy(weight).astype("float32").std() for weight in extractor.trainable_weights if len(weight.shape) > 1
    ]
    return float(np.clip(np.median(sizes) / _FULL_RATE_STD, _MIN_MULTIPLIER, 1)) if sizes else 1.0


class Distiller:
    """What one run of fine-tuning needs beside the model. None of it is saved."""

    def __init__(self, extractor: keras.Model, occluded_share: float, own: OwnPictures, seed: int) -> None:
        self.teacher = copy_extractor(extractor)
        self.teacher.trainable = False
        self.occluder = BatchOccluder(extractor.inputs[0].shape[1:3], occluded_share, own, seed)
        self.step = keras.Variable(0.0, dtype="float32", trainable=False, aggregation="only_first_replica")
        self.trackers = [keras.metrics.Mean(name=name, dtype="float32") for name in TERMS]
        self.first_iteration, self.iterations, self.top_multiplier = 0, 0, top_multiplier(extractor)

    @property
    def variables(self) -> list[keras.Variable]:
        return [*self.teacher.variables, *self.occluder.variables, self.step]

    def begin(self, optimizer: keras.Optimizer, iteration: int, steps_per_epoch: int, epochs: range) -> None:
        """The first of `epochs` starts at this `iteration` of `optimizer`. Without them, the run's end is not known."""
        merged = optimizer.gradient_accumulation_steps or 1
        done, self.iterations = (steps_per_epoch * count // merged for count in (epochs.start, epochs.stop))
        # A closed-form fit has reset the count, if there was one.
        self.first_iteration = int(min(iteration, to_numpy(optimizer.iterations))) - done
        self.step.assign(float(to_numpy(optimizer.iterations)) * merged)

    def forward(self, network: Network, images: Tensor, hidden: Tensor = None, sizes: Tensor = None) -> Outputs:
        """The logits of occluded copies, and what the loss needs."""
        # A crop would move the image under its mask or its padding.
        crop = hidden is None and sizes is None
        clean, occluded, masks = self.occluder(network.pixels(images, hidden, sizes), self.step, crop)
        targets = list(map(ops.stop_gradient, features_of(self.teacher, clean)))
        seen, head = network.replace(fill_hidden=False).forward(occluded, hidden, sizes), network.head
        odds = sum(head.reasoning.cell_odds(group.objects, group.occluders) for group in seen["groups"])
        extents = None if sizes is None else extents_of(sizes, network.image_shape)
        # The likelihood terms come from the targets, so that the head stays a model of clean objects.
        return network.judge(head.with_colours(targets, clean), hidden, sizes) | {
            "logits": seen["logits"],
            "restoration_error": restoration_error(seen["features"][: len(targets)], targets, masks),
            "cells": (odds, seen["groups"][0].importance, head.cells(masks, extents), head.cells(hidden, extents)),
        }

    def multiplier(self, iteration: Tensor) -> Tensor:
        """The factor on the backbone's learning rate: a linear warm-up, then a cosine decay if the end is known."""
        done = ops.cast(iteration, "float32") - self.first_iteration
        rise = max(_WARM_UP_SHARE * self.iterations, 1) if self.iterations else _OPEN_ENDED_WARM_UP
        multiplier = ops.minimum((done + 1) / rise, 1.0)
        if self.iterations:
            multiplier = multiplier * (1 + ops.cos(np.pi * ops.clip(done / self.iterations, 0, 1))) / 2
        return self.top_multiplier * ops.maximum(multiplier, _MIN_MULTIPLIER)
