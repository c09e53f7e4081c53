import importlib

import numpy as np
import pytest
from local_voc import OBJECTS, prepare_voc
from PIL import Image

from keras_compnet.data import from_tfds, load_images, read_image, resize_image

pytestmark = pytest.mark.tensorflow

tfds = pytest.importorskip("tensorflow_datasets")

SIZE = (12, 10)


def rows(dataset):
    return sorted((int(label), image.tobytes()) for image, label in dataset.unbatch().as_numpy_iterator())


@pytest.fixture(scope="module")
def voc(tmp_path_factory):
    return prepare_voc(tmp_path_factory.mktemp("voc"))


def test_voc_boxes_give_the_pixels_cut_from_the_files(voc):
    data_dir, photos = voc
    data = from_tfds("voc/2007", split="test", data_dir=data_dir, image_size=SIZE, batch_size=3)
    expected = [
        (data.class_names.index(name), resize_image(read_image(path)[top:bottom, left:right], SIZE).tobytes())
        for path in photos["test"]
        for name, (left, top, right, bottom), _ in OBJECTS
    ]
    assert rows(data.all) == sorted(expected)
    assert (len(data.class_names), len(data.all)) == (20, 3)


def test_classes_and_objects_are_selected_and_photos_split_whole(voc):
    data = from_tfds(
        "voc/2007:5.0.0",  # with a version, the builder is restored from the prepared files
        data_dir=voc[0],
        image_size=SIZE,
        class_names=["car", "train", "bus"],
        keep=lambda annotation: not annotation["is_difficult"],
        validation_split=0.34,
    )
    assert [label for label, _ in rows(data.train)] == [0] * 4 + [2] * 4
    crops = dict.fromkeys(image for _, image in rows(data.validation))
    held_out = [
        [resize_image(read_image(path)[t:b, x:r], SIZE).tobytes() in crops for _, (x, t, r, b), _ in OBJECTS[:2]]
        for path in voc[1]["train"]
    ]
    assert sorted(held_out) == [[False, False]] * 4 + [[True, True]] * 2


@pytest.mark.parametrize("names, message", [(["cars"], "Did you mean 'car'"), (["sofa"], "no labelled image")])
def test_wrong_classes_are_explained(voc, names, message):
    with pytest.raises(ValueError, match=message):
        from_tfds("voc/2007", data_dir=voc[0], class_names=names)


class LocalGreyPhotos(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    paths = []

    def _info(self):
        image, label = tfds.features.Image(shape=(None, None, 1)), tfds.features.ClassLabel(names=["odd", "even"])
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict({"image": image, "label": label})
        )

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for index, path in enumerate(self.paths):
            yield index, {"image": path, "label": [1, 0, -1][index]}


def test_whole_images_are_prepared_on_first_use_and_unlabelled_ones_dropped(tmp_path, monkeypatch):
    paths, rng = [tmp_path / f"{index}.png" for index in range(3)], np.random.default_rng(0)
    for path in paths:
        Image.fromarray(rng.integers(0, 256, (9, 17), dtype=np.uint8)).save(path)
    monkeypatch.setattr(LocalGreyPhotos, "paths", paths)
    data = from_tfds("local_grey_photos", data_dir=tmp_path / "tfds", image_size=SIZE)
    images = load_images(paths, SIZE)
    assert rows(data.all) == [(0, images[1].tobytes()), (1, images[0].tobytes())]
    assert data.class_names == ["odd", "even"]


class LocalBoxedPhoto(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    PIXELS = np.random.default_rng(0).integers(0, 256, (20, 40, 3), dtype=np.uint8)

    def _info(self):
        kinds = tfds.features
        features = {"image": kinds.Image(), "label": kinds.ClassLabel(names=["bird"]), "bbox": kinds.BBoxFeature()}
        return tfds.core.DatasetInfo(builder=self, features=kinds.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        yield "box", {"image": self.PIXELS, "label": 0, "bbox": tfds.features.BBox(0.1, 0.5, 0.9, 0.75)}
        yield "line", {"image": self.PIXELS, "label": 0, "bbox": tfds.features.BBox(0.1, 0.5, 0.9, 0.5)}


def test_one_box_an_example_is_cropped_and_empty_boxes_dropped(tmp_path):
    data = from_tfds("local_boxed_photo", data_dir=tmp_path, image_size=SIZE)
    assert rows(data.all) == [(0, resize_image(LocalBoxedPhoto.PIXELS[2:18, 20:30], SIZE).tobytes())]


BOXES = [tfds.features.BBox(0.1, 0.5, 0.6, 0.75), tfds.features.BBox(0.0, 0.0, 1.0, 1.0)]
CROP = resize_image(LocalBoxedPhoto.PIXELS[2:12, 20:30], SIZE).tobytes()


class LocalLayout(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    features = example = None

    def _info(self):
        features = tfds.features.FeaturesDict({"image": tfds.features.Image(), **self.features})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        yield 0, {"image": LocalBoxedPhoto.PIXELS, **self.example}


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(features, example, **options):
        monkeypatch.setattr(LocalLayout, "features", features)
        monkeypatch.setattr(LocalLayout, "example", example)
        return rows(from_tfds("local_layout", data_dir=tmp_path, image_size=SIZE, **options).all)

    return load


def kinds():
    return tfds.features.ClassLabel(names=["cat", "dog"])


def boxes(**fields):
    return tfds.features.Sequence({"bbox": tfds.features.BBoxFeature(), **fields})


def test_crowds_are_left_out(load):
    objects = [{"bbox": box, "label": 1, "is_crowd": bool(crowd)} for crowd, box in enumerate(BOXES)]
    assert load({"objects": boxes(label=kinds(), is_crowd=np.bool_)}, {"objects": objects}) == [(1, CROP)]


def test_boxes_take_the_label_of_their_photo_and_keep_sees_every_field(load):
    marks = {"hidden": np.bool_, "points": tfds.features.Sequence(np.int64)}
    objects = [{"bbox": box, "marks": {"hidden": bool(at), "points": [7] * (at + 1)}} for at, box in enumerate(BOXES)]
    seen = []

    def keep(one):
        seen.append((one["year"], one["marks"]["points"].tolist()))
        return not one["marks"]["hidden"]

    features = {"label": kinds(), "year": np.int64, "objects": boxes(marks=marks)}
    assert load(features, {"label": 1, "year": 2020, "objects": objects}, keep=keep) == [(1, CROP)]
    assert seen == [(2020, [7]), (2020, [7, 7])]


def test_boxes_that_are_not_used_are_reported(load):
    with pytest.warns(UserWarning, match="Whole images.*faces"):
        load({"label": kinds(), "faces": boxes()}, {"label": 0, "faces": [{"bbox": BOXES[0]}]})


def test_kitti_boxes_count_from_the_bottom(tmp_path, monkeypatch):
    builder = type(tfds.builder("kitti", data_dir=tmp_path))
    kitti = importlib.import_module(builder.__module__)
    box = kitti._build_bounding_box(kitti.RawBoundingBox(top=2, bottom=12, left=20, right=30), 20, 40)
    sizes = {"truncated": 0.0, "alpha": 0.0, "rotation_y": 0.0, "dimensions": [1.0] * 3, "location": [1.0] * 3}
    objects = [{"type": "Van", "occluded": 0, "bbox": box, **sizes}]
    example = {"image": LocalBoxedPhoto.PIXELS, "image/file_name": "0.png", "objects": objects}
    monkeypatch.setattr(builder, "_split_generators", lambda *_: {"train": [(0, example)]})
    data = from_tfds("kitti", data_dir=tmp_path, image_size=SIZE)
    assert rows(data.all) == [(data.class_names.index("Van"), CROP)]


def test_unsuitable_dataset_is_refused_before_it_is_prepared(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.DatasetBuilder, "download_and_prepare", lambda _: pytest.fail("prepared"))
    with pytest.raises(ValueError, match="needs the features `image`.*Received"):
        from_tfds("iris", data_dir=tmp_path)
