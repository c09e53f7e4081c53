"""The user's occluders, which a model keeps for every later fit and saves with its weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from PIL import Image

from keras_compnet._core.types import DataSource, Shape
from keras_compnet.initialization.sampling import given_occluders
from keras_compnet.occlusion.generator import Occluders, generator_of
from keras_compnet.occlusion.pictures import OwnPictures


@dataclass(frozen=True)
class OwnOccluders:
    pictures: OwnPictures = OwnPictures()  # the argument `occluders`
    images: np.ndarray | None = None  # the argument `occluder_images`

    def updated(
        self, occluders: Occluders | None, images: DataSource | None = None, shape: Shape = ()
    ) -> "OwnOccluders":
        """Each argument that is given replaces its part."""
        return OwnOccluders(
            self.pictures if occluders is None else generator_of(occluders).pictures,
            self.images if images is None else np.concatenate([one.images for one in given_occluders(images, shape)]),
        )

    def arrays(self) -> dict[str, np.ndarray]:
        found = {
            f"{kind}.{number}": np.asarray(picture)
            for kind, pictures in self.pictures._asdict().items()
            for number, picture in enumerate(pictures)
        }
        return found if self.images is None else found | {"images": self.images}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "OwnOccluders":
        def pictures(kind: str) -> list[Image.Image]:
            count = sum(key.startswith(f"{kind}.") for key in arrays)
            return [Image.fromarray(arrays[f"{kind}.{number}"]) for number in range(count)]

        return cls(OwnPictures(*map(pictures, OwnPictures._fields)), arrays.get("images"))
