"""The user's occluders. A model keeps them for later fits, but its files hold only a hash of them."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from keras_compnet._core.types import DataSource, Shape
from keras_compnet.initialization.sampling import given_occluders
from keras_compnet.legacy.files import occluder_pictures
from keras_compnet.occlusion.generator import Occluders, generator_of
from keras_compnet.occlusion.pictures import OwnPictures

_PICTURES, _IMAGES = "occluders", "occluder_images"


@dataclass(frozen=True)
class OwnOccluders:
    held_pictures: OwnPictures = OwnPictures()  # the argument `occluders`
    held_images: np.ndarray | None = None  # the argument `occluder_images`
    missing: Mapping[str, bytes] = field(default_factory=dict)  # the hash of each argument that a file left out

    def require(self, names: Sequence[str] = (_PICTURES, _IMAGES)) -> "OwnOccluders":
        """Raises if a file left out any of `names`, since a fit without them would forget what they have taught."""
        if lacking := [f"`{name}`" for name in names if name in self.missing]:
            raise ValueError(
                f"This model learnt from your own {' and '.join(lacking)}, and its file does not hold those pictures. "
                "This call needs them, so pass them again. To go on without them, pass "
                "`occluders=OcclusionGenerator()`."
            )
        return self

    @property
    def pictures(self) -> OwnPictures:
        return self.require([_PICTURES]).held_pictures

    @property
    def images(self) -> np.ndarray | None:
        return self.require().held_images

    def updated(
        self, occluders: Occluders | None, images: DataSource | None = None, shape: Shape = ()
    ) -> "OwnOccluders":
        """A copy in which each argument that is given replaces its part."""
        pictures = self.held_pictures if occluders is None else generator_of(occluders).pictures
        given = {_PICTURES: occluders is not None, _IMAGES: images is not None}
        declined = given[_PICTURES] and not any(pictures)
        return OwnOccluders(
            pictures,
            np.concatenate([one.images for one in given_occluders(images, shape)])
            if given[_IMAGES]
            else self.held_images,
            {name: digest for name, digest in self.missing.items() if not given[name] and not declined},
        )

    def digests(self) -> dict[str, bytes]:
        parts = {
            _PICTURES: itertools.chain(*self.held_pictures),
            _IMAGES: () if self.held_images is None else self.held_images,
        }
        pixels = {name: b"".join(hashlib.sha256(x.tobytes()).digest() for x in own) for name, own in parts.items()}
        return {name: hashlib.sha256(one).digest() for name, one in pixels.items() if one} | dict(self.missing)

    def restores(self, earlier: "OwnOccluders") -> bool:
        """Whether these are just the pictures that the file of `earlier` left out."""
        return _PICTURES in earlier.missing and self.digests().get(_PICTURES) == earlier.missing[_PICTURES]

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: np.frombuffer(digest, "uint8") for name, digest in self.digests().items()}

    def loaded(self, arrays: Mapping[str, np.ndarray]) -> "OwnOccluders":
        """The occluders of a file. These stay if they are the same, as when a model reads its own checkpoint."""
        if digests := {name: arrays[name].tobytes() for name in (_PICTURES, _IMAGES) if name in arrays}:
            return self if digests == self.digests() else OwnOccluders(missing=digests)
        return OwnOccluders(*occluder_pictures(arrays))
