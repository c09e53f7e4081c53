"""Fits a `SceneModel` to a sample of the training frames."""

from collections.abc import Iterator

import keras
import numpy as np
from tqdm.auto import tqdm

from keras_compnet._core import checks
from keras_compnet._core.types import Verbosity
from keras_compnet._inputs.batches import in_groups
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.scenes import geometry, order, outlines, reader, voting
from keras_compnet.scenes.claims import claim_of, hidden_in_box
from keras_compnet.scenes.lessons import Lesson, Teacher
from keras_compnet.scenes.model import SceneModel, view_size
from keras_compnet.scenes.sampling import Scenery

_MOST_LESSONS, _LESSONS_EACH, _EPOCHS, _TO_PROJECT = 2560, 12, 24, 128


def _shapes(scenery: Scenery, classes: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each class's shapes and aspect, and each object's mask."""
    labels, side = np.array([one.label for one in scenery.objects]), (outlines.SIDE, outlines.SIDE)
    shapes, aspects = np.tile(outlines.PLAIN_SHAPE, (classes, outlines.SHAPES, 1, 1)), np.full(classes, np.nan)
    masks = np.empty((len(labels), *side), "float32")
    for label in np.unique(labels):
        members = [one for one in scenery.objects if one.label == label]
        colours = [outlines.Colours(one.pixels, one.box) for one in members]
        shapes[label], masks[labels == label] = outlines.fit_shapes(colours, rng)
        aspects[label] = np.median(geometry.log_aspect(np.array([one.box for one in members])))
    return shapes, aspects, masks


def _lessons(teacher: Teacher, count: int, rng: np.random.Generator) -> Iterator[Lesson]:
    labels = np.array([one.label for one in teacher.objects])
    # Rare classes get more than their share, but not an equal one, which a few objects could not fill.
    odds = np.bincount(labels)[labels] ** -0.5
    return map(teacher.lesson, rng.choice(len(labels), count, p=odds / odds.sum()))


def _truth(lesson: Lesson) -> np.ndarray:
    wide, grid = geometry.grown(lesson.box, reader.MARGIN), (reader.GRID, reader.GRID)
    masks = lesson.hidden * lesson.outline, lesson.outline
    return np.stack([geometry.view(mask, wide, grid) for mask in masks], axis=-1)


def _habits(scenes: SceneModel, extractor: keras.Model | None, scenery: Scenery) -> np.ndarray:
    """Without an `extractor`, from the pairs alone whose order is known."""
    pairs, odds = [one for one in scenery.pairs if extractor is not None or not one.sightings], []
    for boxes, sightings in pairs:
        if not sightings:
            odds.append(np.inf)
            continue
        pictures, inner, labels = zip(*sightings, strict=True)
        reading, _ = scenes.read(extractor, pictures, np.array(inner), np.array(labels))
        claims = [
            claim_of(one.pixels, one.box, one.box, scenes.shapes[one.label], hidden)._replace(box=box)
            for one, hidden, box in zip(sightings, hidden_in_box(reading), boxes, strict=True)
        ]
        odds.append(order.by_looks(*claims))
    return order.fit_habits([one.boxes for one in pairs], odds)


def fit_scenes(
    scenery: Scenery,
    extractor: keras.Model,
    classes: int,
    own: OwnPictures,
    batch_size: int,
    seed: int,
    verbose: Verbosity,
) -> SceneModel:
    rng = np.random.default_rng(seed)
    shapes, aspects, masks = _shapes(scenery, classes, rng)
    scenes = SceneModel(shapes, aspects, np.zeros(order.CUES), np.zeros((classes, 0)), view=view_size(extractor))
    teacher = Teacher(scenery, masks, _habits(scenes, None, scenery), own, rng)
    count, parts = min(_MOST_LESSONS, _LESSONS_EACH * len(masks)), []
    with tqdm(total=count, desc="scenes", unit=" images", disable=not verbose) as bar:
        for lessons in in_groups(_lessons(teacher, count, rng), _TO_PROJECT):
            pictures, boxes, wholes, labels = list(zip(*lessons, strict=True))[:4]
            found = [
                scenes.features(extractor, pictures[at : at + batch_size], np.array(boxes[at : at + batch_size]))
                for at in range(0, len(lessons), batch_size)
            ]
            features = [checks.finite_features(np.concatenate(level)) for level in zip(*found, strict=True)]
            scenes.projections = scenes.projections or [reader.Projection.of(features[at]) for at in (0, -1)]
            inputs = [one.astype("float16") for one in scenes.inputs(features, np.array(boxes), np.array(labels))]
            parts.append([*inputs, list(map(_truth, lessons)), geometry.growth(*np.array([boxes, wholes])), labels])
            bar.update(len(lessons))
        *inputs, truths, growth, taught = map(np.concatenate, zip(*parts, strict=True))
        scenes.weights = reader.train(inputs, truths, growth, _EPOCHS, rng)
    scenes.vote = voting.fit_vote(inputs, taught, classes)
    scenes.habits = _habits(scenes, extractor, scenery)
    return scenes
