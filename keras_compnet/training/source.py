"""The images that a fitter learns from."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from keras_compnet._core.types import Verbosity
from keras_compnet.backbones.caching import FeatureCache
from keras_compnet.inference.crop_features import CropFeatures
from keras_compnet.inference.network import Network
from keras_compnet.initialization.sampling import TrainingData
from keras_compnet.structures.batches import Batch
from keras_compnet.training.own_occluders import OwnOccluders


class Source(NamedTuple):
    read: Callable[[], Iterable[Batch]]  # called once for each pass
    class_names: Sequence[str]  # of its labels
    occluders: OwnOccluders
    batch_size: int
    seed: int
    verbose: Verbosity
    cache: FeatureCache | None = None
    distils: bool = False  # whether the training steps fine-tune the backbone by feature distillation

    def for_head(self, network: Network) -> TrainingData:
        return TrainingData(
            read=self.read,
            extract=CropFeatures(network, self.cache),
            class_names=self.class_names,
            image_shape=network.image_shape,
            are_pixels=True,
            occluder_images=self.occluders.images,
            batch_size=self.batch_size,
            group_size=8 * self.batch_size,  # Larger groups mean fewer updates of each class's counts.
            seed=self.seed,
            verbose=self.verbose,
            own=self.occluders.pictures,
        )
