"""Which occluders each use draws. Outlines are functions of `synthetic.shapes`; `OccluderSampler` has the fills.

A fill without outlines brings its own.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

Cover = tuple[float, float]
Odds = Mapping[str, float]


class Row(NamedTuple):
    outlines: Odds
    fills: Odds
    weight: float = 1.0


class Recipe(NamedTuple):
    rows: Sequence[Row]
    cover: Cover = (0.2, 0.8)
    # Where the user has such pictures, they take this share of the draws.
    own: Sequence[str] = ("textures", "cutouts")
    own_share: float = 0.5


# These are the kinds of `OcclusionGenerator`.
BY_KIND = {
    "white": Recipe([Row({"box": 1}, {"white": 1})], own=()),
    "noise": Recipe([Row({"box": 1}, {"noise": 1})], own=()),
    "texture": Recipe([Row({"box": 1}, {"material": 1})], own=["textures"], own_share=1),
    "object": Recipe([Row({"blobs": 1}, {"dead_leaves": 1})], own=["cutouts"], own_share=1),
    "fence": Recipe([Row({"fence": 1}, {"material": 1})], own=()),
    "foliage": Recipe([Row({"foliage": 1}, {"leaves": 1})], own=()),
}

# `adapt` fits the occluder model to this many images of each fill. The first is white and the second is noise.
SURFACES = {"white": 1, "noise": 3, "material": 16, "dead_leaves": 28}
PATCHES = Recipe([Row({"box": 1, "blobs": 1}, {"material": 2, "dead_leaves": 3})], own=())

# `adapt` calibrates on these. A fine-tuned backbone sees through diffuse occluders, so it gets those too.
_PLAIN, _LIFELIKE = {"white": 1, "noise": 1, "material": 2}, {"dead_leaves": 1, "scrambled": 3}
SOLID = Recipe([Row({"box": 0.7, "blobs": 0.3}, _PLAIN), Row({"box": 0.15, "blobs": 0.85}, _LIFELIKE)])
SOLID_OR_DIFFUSE = Recipe([*SOLID.rows, Row({"bars": 1, "speckle": 1}, _PLAIN | _LIFELIKE)])
# Real occluders are mostly other objects, and often of a known class.
UPRIGHT = Recipe([Row({}, {"neighbour": 1})], (0.15, 0.75), own=())

# The fence finder and the refiner learn from these, beside `SOLID`. Fine-tuning draws `FOLIAGE` too.
FENCE = Recipe([Row({"bars": 1}, {"material": 1, "faded": 1})], (0.15, 0.8), own=["textures"])
# Only the fence finder's gates use this, since a segmenter that learns from it is worse on textured bars.
PAINTED = Recipe([Row({"bars": 1}, {"paint": 1})], (0.15, 0.45), own=())
WIRE = Recipe([Row({}, {"wires": 1})], own=())
FOLIAGE = Recipe([Row({"bush": 2, "foliage": 1}, {"vegetation": 3, "dappled": 1})], (0.15, 0.8), own=())

# Copy-paste puts these in front of an object, beside other objects.
CLUTTER = Recipe(
    [Row({"blobs": 11, "box": 3, "bars": 3, "speckle": 3}, {"photo": 15, "material": 7, "dead_leaves": 3})], (0.1, 0.6)
)

# The steps of fine-tuning draw from a bank with this many entries of each kind.
BANK = Row({"box": 88, "blobs": 28, "bars": 22, "speckle": 22}, {"noise": 8, "material": 56, "dead_leaves": 32})
