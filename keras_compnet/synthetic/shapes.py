"""Random occluder outlines as scalar fields.

The pixels below a threshold form the occluder, so any cover is reached by picking a quantile.
"""

import numpy as np

from keras_compnet.synthetic.textures import Size, smooth_field


def _coordinates(size: Size) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = (np.linspace(0, 1, side, dtype=np.float32) for side in size)
    return rows[:, None], columns[None, :]


def box(size: Size, rng: np.random.Generator) -> np.ndarray:
    rows, columns = _coordinates(size)
    aspect = np.exp(rng.uniform(-0.5, 0.5))
    return np.maximum(np.abs(rows - rng.uniform(0.2, 0.8)) * aspect, np.abs(columns - rng.uniform(0.2, 0.8)) / aspect)


def blobs(size: Size, rng: np.random.Generator) -> np.ndarray:
    """One to three irregular lumps."""
    rows, columns = _coordinates(size)
    distances = []
    for _ in range(rng.integers(1, 4)):
        aspect = np.exp(rng.uniform(-0.5, 0.5))
        distances.append(np.hypot((rows - rng.random()) * aspect, (columns - rng.random()) / aspect))
    ragged = 0.07 * smooth_field(size, (5, 5), rng) + 0.02 * smooth_field(size, (13, 13), rng)
    return np.min(distances, axis=0) + rng.uniform(0.3, 1.2) * ragged


def fence(size: Size, rng: np.random.Generator) -> np.ndarray:
    """Parallel bars or a lattice: upright, level or diagonal."""
    angle = rng.choice([0, np.pi / 4, np.pi / 2]) + rng.normal(0, 0.08)
    return _lattice(*_coordinates(size), angle, rng.uniform(5, 14), rng)


def bars(size: Size, rng: np.random.Generator) -> np.ndarray:
    """A fence at any angle, from a few beams to a fine mesh. Half are seen in perspective, and a little bent."""
    rows, columns = _coordinates(size)
    if rng.random() < 0.5:
        depth = 1 + rng.uniform(-0.4, 0.4) * (rows - 0.5) + rng.uniform(-0.4, 0.4) * (columns - 0.5)
        rows, columns = ((axis - 0.5) / depth + 0.008 * smooth_field(size, (5, 5), rng) for axis in (rows, columns))
    return _lattice(rows, columns, rng.uniform(0, np.pi), np.exp(rng.uniform(np.log(3), np.log(20))), rng)


def _lattice(rows: np.ndarray, columns: np.ndarray, angle: float, count: float, rng: np.random.Generator) -> np.ndarray:
    return np.min(
        [
            np.abs((count * (rows * np.sin(turn) + columns * np.cos(turn)) + rng.random()) % 1 - 0.5)
            for turn in (angle, angle + np.pi / 2)[: rng.integers(1, 3)]
        ],
        axis=0,
    )


def foliage(size: Size, rng: np.random.Generator) -> np.ndarray:
    """Many small patches, in loose clumps."""
    cells = int(rng.integers(14, 32))
    return smooth_field(size, (cells, cells), rng) + 0.5 * smooth_field(size, (4, 4), rng)


def speckle(size: Size, rng: np.random.Generator) -> np.ndarray:
    """Ragged patches of many sizes at once."""
    slope = rng.uniform(-0.7, 0.3)
    return np.sum([cells**slope * smooth_field(size, (cells, cells), rng) for cells in (4, 8, 16, 32, 48)], axis=0)


def bush(size: Size, rng: np.random.Generator) -> np.ndarray:
    """Clumps with many gaps, and sometimes with the fine edges of small leaves."""
    gaps, clumps, edges = speckle(size, rng), blobs(size, rng), smooth_field(size, (72, 72), rng)
    return gaps / gaps.std() + rng.uniform(0, 1.5) * clumps / clumps.std() + max(rng.uniform(-0.5, 0.8), 0) * edges


def cut(field: np.ndarray, cover: float, region: np.ndarray | None = None) -> np.ndarray:
    """The mask that hides the share `cover` of `region` (by default, of the whole image)."""
    values = field.ravel() if region is None else field[region]
    rank = min(int(cover * values.size), values.size - 1)
    return field < np.partition(values, rank)[rank]
