"""Class folders and CSV files."""

import shutil
import unicodedata

import keras
import numpy as np
import pytest
from PIL import Image

from keras_compnet.data import find_images, from_csv, from_folder, load_images, read_image, resize_image, splits

pytestmark = pytest.mark.tensorflow

pytest.importorskip("tensorflow")

SIZE = (8, 6)
COUNTS = {"bus": 10, "train": 5, "vélo": 1}


def arrays(dataset):
    return tuple(np.concatenate(part) for part in zip(*dataset.as_numpy_iterator(), strict=True))


def identities(dataset):
    return [image.tobytes() for image in arrays(dataset)[0]]


@pytest.fixture
def root(tmp_path):
    rng = np.random.default_rng(0)
    for name, count in COUNTS.items():
        (tmp_path / name).mkdir()
        for index in range(count):
            Image.fromarray(rng.integers(0, 256, (20, 30, 3), dtype=np.uint8)).save(tmp_path / name / f"n {index}.png")
    return tmp_path


@pytest.mark.parametrize("memory", [splits.MAX_BYTES_IN_MEMORY, 0], ids=["in memory", "on disk"])
def test_folder_gives_the_pixels_that_prediction_reads(root, monkeypatch, memory):
    monkeypatch.setattr(splits, "MAX_BYTES_IN_MEMORY", memory)
    data = from_folder(root, image_size=SIZE, batch_size=5)
    images, labels = arrays(data.all)
    np.testing.assert_array_equal(images, load_images(find_images(root), SIZE), strict=True)
    assert labels.tolist() == [0] * 10 + [1] * 5 + [2]
    assert (data.class_names, data.validation, len(data.train), len(data.all)) == (list(COUNTS), None, 4, 4)
    assert data.train.element_spec[0].shape.as_list() == [None, *SIZE, 3]

    model = keras.Sequential([keras.Input((*SIZE, 3)), keras.layers.Flatten(), keras.layers.Dense(3)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(data.train, shuffle=False, verbose=0)
    assert int(keras.ops.convert_to_numpy(model.optimizer.iterations)) == 4


def test_split_is_stratified_disjoint_and_seeded(root):
    first, again, other = (from_folder(root, image_size=SIZE, validation_split=0.4, seed=seed) for seed in (1, 1, 2))
    assert np.bincount(arrays(first.validation)[1], minlength=3).tolist() == [4, 2, 0]
    epoch = identities(first.train)
    assert sorted(epoch + identities(first.validation)) == sorted(identities(first.all))
    assert identities(again.train) == epoch
    assert identities(again.validation) == identities(first.validation) != identities(other.validation)
    next_epoch = identities(first.train)
    assert next_epoch != epoch and sorted(next_epoch) == sorted(epoch)
    label_of = dict(zip(identities(first.all), arrays(first.all)[1], strict=True))
    assert all(label_of[image.tobytes()] == label for image, label in zip(*arrays(first.train), strict=True))


@pytest.mark.parametrize("share", [0.01, 0.3, 0.99])
def test_split_keeps_photos_whole_and_classes_on_both_sides(share):
    photos = np.repeat(np.arange(12), 4)
    labels = np.where(np.arange(48) % 4, photos % 3, 3)
    held_out = splits.hold_out(labels.tolist(), photos.tolist(), share, seed=0)
    assert not set(photos[held_out]) & set(photos[~held_out])
    assert set(labels[held_out]) == set(labels[~held_out]) == {0, 1, 2, 3}


def test_split_of_single_photos_is_refused():
    with pytest.raises(ValueError, match="at least two photos"):
        splits.hold_out([0, 1], ["a", "b"], 0.5, seed=0)


def test_clutter_is_not_data(root):
    clean = find_images(root)
    for name in [".DS_Store", "._n 0.png", "Thumbs.db", ".ipynb_checkpoints/a.png", "__MACOSX/a.png"]:
        for folder in (root, root / "bus"):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copy(clean[0], folder / name)
    (root / "bus" / "notes.txt").write_text("P1 is the first car park")
    (root / "bus" / "loop").symlink_to(root / "bus")
    assert find_images(root) == clean
    assert find_images([clean[0], root / "Thumbs.db"]) == clean[:1]
    data = from_folder(root, image_size=SIZE)
    assert data.class_names == list(COUNTS)
    np.testing.assert_array_equal(arrays(data.all)[0], load_images(clean, SIZE))


def test_test_folder_keeps_the_numbering(root):
    shutil.rmtree(root / "bus")
    (root / "vélo").rename(root / unicodedata.normalize("NFD", "vélo"))
    data = from_folder(root, image_size=SIZE, class_names=["vélo", "bus", "train"])
    assert arrays(data.all)[1].tolist() == [2] * 5 + [0]
    assert data.class_names == ["vélo", "bus", "train"]
    with pytest.raises(ValueError, match="Class 'train'.*Did you mean 'trains'"):
        from_folder(root, class_names=["vélo", "trains"])


@pytest.mark.parametrize("name", ["bad.jpg", "phone.HEIC"])
def test_broken_file_is_named_and_skipped_only_on_request(root, name):
    (root / "bus" / name).write_bytes(b"nothing")
    with pytest.raises(ValueError, match=f"{name}.*skip_broken"):
        from_folder(root, image_size=SIZE)
    with pytest.warns(UserWarning, match=name):
        data = from_folder(root, image_size=SIZE, batch_size=1, skip_broken=True)
    assert len(data.all) == len(arrays(data.all)[1]) == 16


def test_what_is_left_out_is_reported(root):
    (root / "tram").mkdir()
    shutil.copy(root / "bus" / "n 0.png", root / "loose.png")
    with pytest.warns(UserWarning, match="tram"), pytest.warns(UserWarning, match="loose.png"):
        assert from_folder(root, image_size=SIZE).class_names == list(COUNTS)


def test_wrong_folders_are_explained(root):
    for split in ("train", "test"):
        shutil.copytree(root / "bus", root / "set" / split / "bus")
    with pytest.raises(ValueError, match="holds splits, not classes"):
        from_folder(root / "set")
    with pytest.raises(ValueError, match="no class folders"):
        from_folder(root / "bus")
    for read in (from_folder, find_images, from_csv):
        with pytest.raises(FileNotFoundError, match="absent"):
            read(root / "absent")


@pytest.mark.parametrize(
    "option", [{"validation_split": 1}, {"batch_size": 0}, {"image_size": (8, 8, 3)}, {"class_names": "bus"}]
)
def test_arguments_are_checked(root, option):
    with pytest.raises(ValueError, match=f"Received: {next(iter(option))}="):
        from_folder(root, **option)


HEADER = "path,label,xmin,ymin,xmax,ymax\n"
TABLE = HEADER + "vélo/n 0.png,vélo,2,3,12.25,15\nbus/n 1.png,bus,,,,\nbus/n 1.png,vélo,-4,5,99,9\n"
SAVED_AS = {
    "clean": TABLE,
    "byte-order mark": "\ufeff" + TABLE,
    "semicolons and decimal commas": TABLE.replace(",", ";").replace(".25", ",25"),
    "tabs": TABLE.replace(",", "\t"),
    "CRLF": TABLE.replace("\n", "\r\n"),
    "CR": TABLE.replace("\n", "\r"),
    "header case": TABLE.replace(HEADER, "File Name,CLASS,X_min,Y_min,X_max,Y_max\n"),
    "empty rows": TABLE.replace("\n", "\n\n,,,,,\n"),
    "title": "sep=,\nPhotos, March\n\n" + TABLE,
    "spaces": TABLE.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in TABLE.splitlines()),
    "other columns": "".join(f"{index or ''},{line},note\n" for index, line in enumerate(TABLE.splitlines())),
    "short rows": TABLE.replace(",,,,", ""),
    "backslashes": TABLE.replace("/", "\\"),
}


def load_table(root, text, **options):
    (root / "labels.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return from_csv(root / "labels.csv", image_size=SIZE, **options)


@pytest.mark.parametrize("form", SAVED_AS)
def test_csv_gives_the_clean_rows(root, form):
    data = load_table(root, SAVED_AS[form])
    bicycle, bus = read_image(root / "vélo/n 0.png"), read_image(root / "bus/n 1.png")
    images, labels = arrays(data.all)
    np.testing.assert_array_equal(images, [resize_image(crop, SIZE) for crop in (bicycle[3:15, 2:12], bus, bus[5:9])])
    assert (data.class_names, labels.tolist()) == (["bus", "vélo"], [1, 0, 1])


def test_csv_without_boxes_keeps_the_numbering(root):
    data = load_table(root, f"label,path\nNA,{root / 'bus/n 0.png'}\n007,bus/n 1.png", class_names=["a", "NA", "007"])
    assert arrays(data.all)[1].tolist() == [1, 2]


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "needs a header"),
        ("a.png,bus\n", "needs a header"),
        (HEADER, "no rows"),
        (TABLE.encode("cp1252"), "CSV UTF-8"),
        (TABLE.encode("utf-16"), "CSV UTF-8"),
        ("path,label,Label\n", "more than one `label`"),
        ("path,label,xmin,ymin\n", r"lacks the box columns \['xmax', 'ymax'\]"),
        ("path,label,x,y,width,height\n", "lacks the box columns"),
        ("path,label\n\na.png,bus, red\n", "line 3: More cells"),
        ("path,label\na.png,\n", "line 2: The label is empty"),
        ('path,label\na.png,"bus\nb.png,bus\n', "line 2: The label holds a line break"),
        ("path,label\na.png,bus\nb.png,Bus\n", "line 3: .*look like one class"),
        ("path,label\na.png,bus\nb.png,ｂｕｓ.\n", "line 3: .*look like one class"),
        ("path,label\na.png,bus\0\n", "line 2: .*control character"),
        ("path,label\nabsent.png,bus\n", "line 2: Cannot read .*absent.png"),
        (HEADER + "a.png,bus,1,2,nan,4", "line 2: .*xmax='nan'"),
        (HEADER + "a.png,bus,1,2,,4", "line 2: .*xmax=''"),
        (HEADER + 'a.png,bus,1,2,"1,234",4', "line 2: .*thousands"),
        (HEADER.replace(",", ";") + "a.png;bus;1;2;1.234;4", "line 2: .*thousands"),
        (HEADER + "a.png,bus,9,2,3,4", "line 2: .*xmin < xmax"),
        (HEADER + "a.png,bus,0.1,0.1,0.9,1", "line 2: .*in pixels"),
        (HEADER + "bus/n 0.png,bus,40,0,50,9", "line 2: .*covers no pixel.*30x20"),
    ],
)
def test_csv_errors_name_the_cause(root, text, message):
    with pytest.raises(ValueError, match=message):
        load_table(root, text)


def test_nothing_left_after_skipping(root):
    with pytest.warns(UserWarning, match="absent.png"), pytest.raises(ValueError, match="None of the 1 images"):
        load_table(root, "path,label\nabsent.png,bus\n", skip_broken=True)


@pytest.mark.parametrize(("on_disk", "in_table"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_csv_finds_a_file_however_its_accents_are_stored(root, on_disk, in_table):
    expected = load_images([root / "vélo" / "n 0.png"], SIZE)
    (root / "vélo" / "n 0.png").rename(root / unicodedata.normalize(on_disk, "été.png"))
    rows = "path,label\nbus/n 0.png,bus\nété.png,vélo\n"
    (root / "table.csv").write_text(unicodedata.normalize(in_table, rows), encoding="utf-8")
    data = from_csv(root / "table.csv", image_size=SIZE)
    assert data.class_names == ["bus", "vélo"]
    np.testing.assert_array_equal(arrays(data.all)[0][1:], expected)
