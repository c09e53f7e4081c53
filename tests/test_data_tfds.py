import numpy as np
import pytest
from local_voc import OBJECTS, prepare_voc
from PIL import Image

from keras_compnet.data import from_tfds, load_images, read_image, resize_image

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


def test_unsuitable_dataset_is_refused_before_it_is_prepared(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.DatasetBuilder, "download_and_prepare", lambda _: pytest.fail("prepared"))
    with pytest.raises(ValueError, match="needs the features `image`.*Received"):
        from_tfds("iris", data_dir=tmp_path)
