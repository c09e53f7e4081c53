"""A picture of occlusion maps, for the demo and the HTML report."""

from matplotlib.figure import Figure

from keras_compnet import CompNet, plots
from keras_compnet._inputs.batches import Batch, join
from keras_compnet.occlusion import KINDS, OcclusionGenerator

SIZE = 2 * len(KINDS)


def gallery(model: CompNet, images: Batch, seed: int) -> Figure:
    """A column for each kind of occluder, light in the first row and heavier in the second."""
    generator = OcclusionGenerator(seed=seed)
    cells = [(kind, level) for level in ("L1", "L2") for kind in KINDS]
    pairs = zip(images, cells, strict=False)
    occluded = [one.occluded(*generator.occlude(one.cropped().images[0], *cell)) for one, cell in pairs]
    return plots.overlays(model, join(occluded).inputs, columns=len(KINDS))
