"""A picture of occlusion maps, for the demo and the HTML report."""

import numpy as np
from matplotlib.figure import Figure

from keras_compnet import CompNet, plots
from keras_compnet.occlusion import KINDS, OcclusionGenerator

SIZE = 2 * len(KINDS)


def gallery(model: CompNet, images: np.ndarray, seed: int) -> Figure:
    """A column for each kind of occluder, light in the first row and heavier in the second."""
    generator = OcclusionGenerator(seed=seed)
    cells = [(kind, level) for level in ("L1", "L2") for kind in KINDS]
    occluded = [generator.occlude(image, *cell)[0] for image, cell in zip(images, cells, strict=False)]
    return plots.overlays(model, np.stack(occluded), columns=len(KINDS))
