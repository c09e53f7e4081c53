"""The page of doubts in a real browser, from each kind of edit to the corrected file."""

import json
import warnings

import numpy as np
import pytest
from browsing import needs_browser, reviewers
from label_files import NAMES, Box, write
from PIL import Image
from reviews import review_of

from keras_compnet import data, evaluation
from keras_compnet.audit.page import pictures
from keras_compnet.audit.page.building import review_page
from keras_compnet.audit.queues import queues_of

pytestmark = [pytest.mark.tensorflow, needs_browser]
HOSTILE = "</script><img src=x onerror=alert(1)>@DATA@@SCRIPT@\u2028'\""
CAR, OTHER, GAP = (20, 10, 60, 50), (70, 20, 110, 60), (30, 55, 50, 75)
FRAMES = {name: [Box("car", CAR, 0), Box("car", OTHER, 1)] for name in "abc"}


@pytest.fixture(scope="module")
def new_person():
    with reviewers() as function:
        yield function


def page_of(home, kind="coco", missing=GAP):
    """Each frame's first box seems to be a bus. In frame a it is also occluded and off, and one box is missing."""
    if not (home / "set").exists():
        write(kind, home / "set", FRAMES)
    review = review_of(annotations := data.read_boxes(home / "set"), model_grade=1)
    for at in (0, 2, 4):
        review.rows[at]["class_doubt"] = 0.99 - at / 100
    review.rows[0] |= {"grade_doubt": 0.9, "box_doubt": 0.8, "suggested_xmin": 24, "suggested_ymin": 12}
    review.rows[0] |= {"suggested_xmax": 62, "suggested_ymax": 48}
    review.rows[5]["empty_doubt"] = 0.9
    row = dict(zip(("xmin", "ymin", "xmax", "ymax"), missing, strict=True))
    review.missing = [row | {"label": annotations.class_names[0], "missing_doubt": 0.9, "track_id": None}]
    review.missing_frames = [0]
    (home / "page.html").write_text(review_page(review, queues_of(review, None), home), "utf-8")
    return home / "page.html"


def corrected(home, *files):
    evaluation.apply_decisions(home / "set", files, home / "fixed")
    frames = data.read_boxes(home / "fixed", home / "set")
    return [[Box(*one) for one in zip(x.labels, map(tuple, x.boxes.round()), x.grades, strict=True)] for x in frames]


def test_each_edit_by_keyboard_reaches_the_file(new_person, tmp_path):
    tab = new_person().open(page_of(tmp_path))
    assert "4 of the 6 labelled boxes, and 1 that may be missing" in tab.text("extent")
    assert [word in tab.text("doubts") for word in ("looks like bus", "looks occluded", "blue box")] == [True] * 3
    # No box has the last class, and the suggestion is another.
    tab.press(
        "c", "ArrowDown", "Escape", "g", "ArrowDown", "ArrowDown", "Escape", "e", "Shift+ArrowLeft", "Shift+ArrowLeft"
    )
    tab.press("e", "Shift+ArrowDown")
    tab.decide("a")
    tab.decide("a")
    tab.press("n")
    tab.decide("d")
    tab.press("n")
    tab.decide("r")
    tab.press("4", "e", "Shift+ArrowRight", "c", "ArrowUp", "Escape")
    assert tab.text("queues").count("1 of 1 decided") == 4
    a, b, c = corrected(tmp_path, tab.save(tmp_path / "decisions.json"))
    assert a == [Box("vélo", (18, 11, 60, 50), 2), FRAMES["a"][1], Box("bus", (30, 55, 51, 75), -1)]
    assert b == [Box("bus", CAR, 0), FRAMES["b"][1]] and c == FRAMES["c"][:1]


@pytest.mark.parametrize("kind", ["yolo", "turned"])
def test_dragged_edges_are_written_in_the_files_own_coordinates(new_person, kind, tmp_path):
    if kind == "turned":  # The tool drew on the photos as they are stored, and they are shown upright.
        for file in write("voc", tmp_path / "set", FRAMES).glob("*/*.png"):
            (exif := Image.Exif())[0x0112] = 6
            Image.open(file).save(file.with_suffix(".jpg"), exif=exif)
            file.unlink()
    tab = new_person().open(page_of(tmp_path, kind, (5, 5, 25, 15)))
    (left, top, right, bottom), other = data.read_boxes(tmp_path / "set")[0].boxes
    tab.drag((right, (top + bottom) / 2), (right - 7, top))
    tab.drag((left + 9, top), (left, top + 5))
    assert tab.page.is_disabled("#grade") == (kind == "yolo")
    tab.press("f")
    tab.page.mouse.click(*tab.on_screen(*(other[:2] + other[2:]) / 2))
    tab.look()
    tab.page.click("#remove")
    tab.press("4")
    tab.drag((25, 10), (28, 10))
    [a, *_] = corrected(tmp_path, tab.save(tmp_path / "decisions.json"))
    assert [one.edges for one in a] == [(left, top + 5, right - 7, bottom), (5, 5, 28, 15)]


def test_it_zooms_shows_the_whole_frame_and_takes_a_new_box(new_person, tmp_path):
    tab = new_person().open(page_of(tmp_path))

    def window():
        return [float(one) for one in tab.page.get_attribute("#view", "viewBox").split()]

    first = window()
    tab.press("+")
    assert window()[2] == pytest.approx(first[2] / 1.5)
    tab.press("f")
    assert window() == [0, 0, 120, 80] and tab.page.locator(".neighbour").count() == 2
    tab.page.wait_for_selector("#original[href$='/set/images/a.png']")
    tab.press("b", "b", "u")
    assert corrected(tmp_path, tab.save(tmp_path / "d.json"))[0][2:] == [Box("car", (47, 27, 73, 53), -1)]


def test_a_double_click_or_a_held_key_decides_one_card(new_person, tmp_path):
    tab = new_person().open(page_of(tmp_path))

    def hold(key):
        for _ in range(4):
            tab.page.keyboard.down(key)
            tab.page.wait_for_timeout(130)
        tab.page.keyboard.up(key)

    for act in (
        lambda: tab.page.dblclick("#accept", delay=220),
        lambda: hold("Enter"),
        lambda: hold("a"),
        lambda: tab.page.evaluate("for (const _ of [0, 1]) dispatchEvent(new KeyboardEvent('keydown', {key: 'a'}))"),
    ):
        tab.look()
        act()
        assert "Class: 1 of 3 decided" in tab.text("queues") and tab.text("position") == "Class: 2 of 3"
        tab.press("u")


def test_a_reload_keeps_the_place_and_two_tabs_keep_each_others_work(new_person, tmp_path):
    first, second = ((person := new_person()).open(page := page_of(tmp_path)), person.open(page))
    second.press("5")
    first.decide("a")
    second.decide("a")
    first.decide("a")
    for tab, position in ((first, "Class: 3 of 3"), (second, "Nothing or duplicate: 1 of 1")):
        tab.reload()
        assert tab.text("position") == position and "Class: 2 of 3 decided" in tab.text("queues")
    found = corrected(tmp_path, second.save(tmp_path / "decisions.json"))
    assert [[one.label for one in frame] for frame in found] == [["bus", "car"], ["bus", "car"], ["car"]]


@pytest.mark.slow
def test_no_reload_loses_the_decisions(new_person, tmp_path):
    """Chromium hides the storage from a script that uses it at once, but only on a few reloads in a hundred."""
    tab = new_person().open(page_of(tmp_path))
    tab.decide("a")
    for _ in range(200):
        tab.reload()
        assert "Class: 1 of 3 decided" in tab.text("queues")


@pytest.mark.slow
def test_a_second_person_goes_on_and_may_overrule_what_they_loaded(new_person, tmp_path):
    first, second, third = (new_person().open(page_of(tmp_path)) for _ in range(3))
    first.decide("a")
    first.decide("a")
    theirs = first.save(tmp_path / "first.json")
    assert "not a file of decisions" in second.load(tmp_path / "page.html")
    assert second.load(theirs) == "Loaded 2 decisions."
    second.decide("r")
    with warnings.catch_warnings(action="error"):
        found = corrected(tmp_path, second.save(tmp_path / "second.json"), theirs)
    assert [frame[0].label for frame in found] == ["car", "bus", "car"]
    third.press("ArrowRight")
    third.decide("r")
    assert "1 differ from yours" in third.load(theirs)
    with pytest.warns(UserWarning, match="Conflict"):
        corrected(tmp_path, third.save(tmp_path / "third.json"))


def test_hostile_names_stay_text(new_person, tmp_path):
    file = write("coco", tmp_path / "set", FRAMES) / "annotations/instances_default.json"
    document, name = json.loads(file.read_text("utf-8")), "<svg onload=alert(1)> &amp; '#%41?.png"
    document["categories"][NAMES.index("car")]["name"] = document["annotations"][0]["id"] = HOSTILE
    document["images"][0]["file_name"] = (tmp_path / "set/images/a.png").rename(tmp_path / "set/images" / name).name
    file.write_text(json.dumps(document))
    tab = new_person().open(page_of(tmp_path))
    assert all(HOSTILE in tab.page.text_content(f"#{one}") for one in ("doubts", "where", "label"))
    assert name in tab.text("where") and not tab.page.locator("img").count()
    tab.page.wait_for_selector("#original[href]")
    tab.press("4")
    tab.decide("a")
    assert corrected(tmp_path, tab.save(tmp_path / "decisions.json"))[0][2] == Box(HOSTILE, GAP, -1)


def test_a_picture_of_noise_keeps_to_its_bytes():
    image = np.random.default_rng(0).integers(0, 256, (90, 160, 3), dtype="uint8")
    for one in (pictures.overview(image, 4000), pictures.detail(image, np.array([-50.0, 9, 700, 800]), 4000)):
        assert 2000 < len(one.url) <= 4000


def test_a_deleted_duplicate_is_marked_as_one_of_two(new_person, tmp_path):
    write("coco", tmp_path / "set", FRAMES | {"c": [FRAMES["c"][0]] * 2})
    tab = new_person().open(page_of(tmp_path))
    tab.press("5")
    tab.decide("a")
    assert corrected(tmp_path, file := tab.save(tmp_path / "decisions.json"))[2] == FRAMES["c"][:1]
    assert json.loads(file.read_text())["decisions"][0]["twin"]
