"""Trains the weights of the fence finder that the package ships, on drawn images alone."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
from drawn_scenes import Scenes, photographed

from keras_compnet.fences.segmenter import WEIGHTS_FILE, FenceSegmenter
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.occlusion.recipes import FENCE, FOLIAGE, PAINTED, SOLID, WIRE, Recipe
from keras_compnet.occlusion.sampler import OccluderSampler

BATCH_SIZE, CROP_SIDE, LEARNING_RATE = 8, 128, 0.008
# The finder runs at the model's own size, so it must know fences at each of these.
SIDES = 128, 160, 224, 224
STEPS_PER_SCENE, STEPS_PER_FENCE = 6, 4
FENCES, FENCE_ODDS = (WIRE, FENCE, PAINTED, FOLIAGE), (0.42, 0.23, 0.03, 0.32)
FENCED_SHARE, PHOTOGRAPHED_SHARE, OCCLUDED_SHARE = 0.82, 0.35, 0.1


def random_crop(picture: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    top, left = rng.integers(np.subtract(picture.shape[:2], CROP_SIDE) + 1)
    down, across = 1 - 2 * rng.integers(2, size=2)
    crop = picture[top : top + CROP_SIDE, left : left + CROP_SIDE][::down, ::across]
    return crop.swapaxes(0, int(rng.random() < 0.3)).astype("float32")


def sample(
    scene: np.ndarray, fence: np.ndarray, recipe: Recipe, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A crop of `scene`, mostly behind a recoloured crop of the RGBA `fence`, and each pixel's covered share."""
    image, front = random_crop(scene, rng)[..., rng.permutation(3)], random_crop(fence, rng)
    paint = rng.uniform(0.6, 1.3) * front[..., :3]
    # A fence may be of any colour, and plants may not.
    if recipe is not FOLIAGE:
        paint = paint[..., rng.permutation(3)] * np.exp(rng.normal(0, 0.6 * (rng.random() < 0.3), 3), dtype="float32")
    cover = front[..., 3] * ((rng.random() < FENCED_SHARE) / 255)
    image += cover[..., None] * (np.minimum(paint, 255) - image)
    # Otherwise the finder would learn that a fence is whatever is sharper than the rest.
    if rng.random() < PHOTOGRAPHED_SHARE:
        image = photographed(image, rng.uniform(1, 2), rng).astype("float32")
    return image, cover


def batches(steps: int, rng: np.random.Generator) -> Iterator[tuple]:
    painter = Scenes(rng)
    scenes = [painter.draw(int(side)) for side in rng.choice(SIDES, 1 + steps // STEPS_PER_SCENE)]
    sampler, fences = OccluderSampler(rng, OwnPictures(), scenes), []
    scenes = [sampler.occlude(one, SOLID)[0] if rng.random() < OCCLUDED_SHARE else one for one in scenes]
    for kind in rng.choice(len(FENCES), 1 + steps // STEPS_PER_FENCE, p=FENCE_ODDS):
        mask, paint = sampler.draw(FENCES[kind], (int(rng.choice(SIDES)),) * 2)
        fences.append((np.dstack([paint(), np.rint(255.0 * mask).astype("uint8")]), FENCES[kind]))
    while True:
        chosen = rng.integers([len(scenes), len(fences)], size=(BATCH_SIZE, 2))
        images, covers = map(np.stack, zip(*(sample(scenes[i], *fences[j], rng) for i, j in chosen), strict=True))
        yield images, (covers, covers)


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=24_000, help="of training (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=WEIGHTS_FILE, help="by default, the package's own file")
    given = parser.parse_args(argv)
    segmenter, pixels = FenceSegmenter(seed=0), keras.Input((CROP_SIDE, CROP_SIDE, 3))
    model = keras.Model(pixels, tuple(segmenter(pixels)[:2]))
    rate = keras.optimizers.schedules.PolynomialDecay(LEARNING_RATE, given.steps, 0)
    # Adam takes about four times the steps to get as far.
    optimizer = keras.optimizers.Muon(rate, adam_beta_2=0.98, adam_lr_ratio=0.4, momentum=0.9, rms_rate=None)
    model.compile(optimizer, [keras.losses.BinaryCrossentropy(from_logits=True)] * 2, loss_weights=[0.5, 1])
    data = batches(given.steps, np.random.default_rng(0))
    history = model.fit(data, epochs=10, steps_per_epoch=given.steps // 10, shuffle=False, verbose=2)
    np.savez(given.out, **{weight.name: weight.numpy() for weight in segmenter.weights})
    return history.history["loss"]


if __name__ == "__main__":
    main()
