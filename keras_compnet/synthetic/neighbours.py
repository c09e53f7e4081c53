"""Another object in front: a training image, moved aside or down and a little nearer."""

import numpy as np
from PIL import Image

from keras_compnet.synthetic.textures import smooth_field


def neighbour(photo: np.ndarray, cover: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The mask and colours of an occluder made of the uint8 `photo`. It hides about `cover`, but not from above."""
    (height, width), scale, angle = photo.shape[:2], rng.uniform(1, 1.5), rng.uniform(-0.15, np.pi + 0.15)
    rows, columns = (
        np.linspace(-0.5, 0.5, height, dtype="float32")[:, None],
        np.linspace(-0.5, 0.5, width, dtype="float32"),
    )
    # The object fills its crop but for the corners.
    limit, distance = (scale / 2 * (0.92 + 0.06 * smooth_field((height, width), (6, 6), rng))) ** 4, 0.75
    for step in 0.3 / 2 ** np.arange(5):
        down, across = distance * np.sin(angle), distance * np.cos(angle)
        mask = (rows - down) ** 4 + (columns - across) ** 4 < limit
        distance += step if mask.mean() > cover else -step
    left, top = (side * (0.5 - (0.5 + shift) / scale) for side, shift in ((width, across), (height, down)))
    moved = Image.fromarray(photo).transform(
        (width, height), Image.Transform.AFFINE, (1 / scale, 0, left, 0, 1 / scale, top), Image.Resampling.BILINEAR
    )
    return mask, np.asarray(moved)
