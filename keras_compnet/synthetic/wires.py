"""Thin fences as a camera sees them: railings, mesh and chain-link, with posts, shading and blur."""

import numpy as np

from keras_compnet.synthetic.textures import Size, smooth_field

# Wires closer than this many pixels merge into a haze.
_MIN_SPACING = 7.5


def _families(side: int, rng: np.random.Generator) -> list[tuple[float, float, float]]:
    """For each set of parallel wires: its angle, how many cross the image, and the share that they cover."""
    angle = rng.normal(0, 0.08) if rng.random() < 0.7 else rng.uniform(0, np.pi)
    count, cover = np.exp(rng.uniform(np.log(3.5), np.log(max(side / _MIN_SPACING, 4)))), rng.uniform(0.06, 0.38)
    across, opening, sparser = angle + np.pi / 2, rng.uniform(0.55, 0.95), min(rng.uniform(0.3, 1.7), 1)
    kinds = [
        [(angle, count, cover)],
        [(angle, count, 0.7 * cover), (across, rng.uniform(1, 3), rng.uniform(0.03, 0.12))],
        [(angle, count, cover / 2), (across, count * sparser, cover / 2)],
        [(angle + opening, count, cover / 2), (angle - opening, count, cover / 2)],
    ]
    posts = rng.choice([0, np.pi / 2]) + rng.normal(0, 0.05), rng.uniform(0.7, 2), rng.uniform(0.03, 0.1)
    return kinds[rng.integers(len(kinds))] + [posts] * (rng.random() < 0.3)


def wires(size: Size, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The share of each pixel that the fence covers, and its uint8 colour there."""
    rows, columns = (axis / side - 0.5 for axis, side in zip(np.indices(size, "float32"), size, strict=True))
    if rng.random() < 0.6:
        depth, bend = 1 + rng.uniform(-0.4, 0.4) * rows + rng.uniform(-0.6, 0.6) * columns, rng.uniform(0, 0.008)
        rows, columns = (axis / depth + bend * smooth_field(size, (5, 5), rng) for axis in (rows, columns))
    blur, roundness, sidelight = rng.uniform(1, 2.5), rng.uniform(-0.2, 0.8), rng.normal(0, 0.3)
    kink, side = max(rng.uniform(-0.12, 0.06), 0), max(size)
    alpha, light = np.zeros((2, *size), "float32")
    for angle, count, cover in _families(side, rng):
        sine, cosine, spacing = float(np.sin(angle)), float(np.cos(angle)), float(side / count)
        phase = float(count) * (rows * sine + columns * cosine) + rng.random()
        if kink and count > 3:
            phase += kink * np.sin(2 * np.pi * count * (rows * cosine - columns * sine))
        offset, radius = (phase % 1 - 0.5) * spacing, cover * spacing / 2
        covered, profile = np.clip((radius - abs(offset)) / blur + 0.5, 0, min(1, 2 * radius)), offset / radius
        profile = profile.clip(-1, 1)
        light += covered * (1 - roundness * (profile**2 - 0.3) + sidelight * profile - light)
        alpha += covered * (1 - alpha)
    # The wear imitates patches of shade and of rust, and the sensor's noise.
    wear = sum(
        rng.uniform(0, most) * smooth_field(size, (n, n), rng) for most, n in ((0.25, 4), (0.2, 40), (0.12, side))
    )
    colour = rng.uniform(10, 240) * rng.normal(1, rng.choice([0.04, 0.1, 0.3]), 3)
    return alpha, ((light / (alpha + 1e-6) * (1 + wear))[..., None] * colour).clip(0, 255).astype("uint8")
