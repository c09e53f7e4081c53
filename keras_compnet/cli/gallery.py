"""A picture of occlusion maps, for the demo and the HTML report."""

from matplotlib.figure import Figure

from keras_compnet import CompNet, plots
from keras_compnet.occlusion.generator import KINDS, Occluders, generator_of
from keras_compnet.structures.batches import Batch, join

SIZE = 2 * len(KINDS)


def gallery(model: CompNet, images: Batch, seed: int, occluders: Occluders | None = None) -> Figure:
    """A figure of the occlusion maps for each kind of occluder, at the levels L1 and L2."""
    generator = generator_of(occluders, seed=seed)
    cells = [(kind, level) for kind in KINDS for level in ("L1", "L2")]
    pairs = zip(images, cells, strict=False)
    occluded = [one.occluded(*generator.occlude(one.cropped().images[0], *cell)) for one, cell in pairs]
    return plots.overlays(model, join(occluded).inputs, columns=4, beside=True)
