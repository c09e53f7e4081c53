"""The audit's page with thousands of doubts, each in a frame of its own, as Chromium opens it."""

import json
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from steps import Row

from keras_compnet import data
from keras_compnet.audit.filling import Blanks
from keras_compnet.audit.framewise import box_columns, label_columns
from keras_compnet.audit.page.building import review_page
from keras_compnet.audit.queues import queues_of
from keras_compnet.evaluation import BoxReview
from keras_compnet.structures.frames import GRADE_BORDERS
from keras_compnet.synthetic.frames import draw_frame, save_frames
from timing.measuring import Setup

SIZE, OBJECTS, IMAGES = (480, 640), 8, 4


def doubting(folder: Path, count: int) -> BoxReview:
    """A review of `count` frames, which share a few grainy images. It doubts the class of each frame's first box."""
    rng = np.random.default_rng(0)
    file = save_frames((draw_frame(rng, OBJECTS, SIZE, 120) for _ in range(IMAGES)), folder)
    for image in (folder / "images").iterdir():
        grainy = data.read_image(image) + rng.normal(0, 12, (*SIZE, 3))
        Image.fromarray(grainy.clip(0, 255).astype("uint8")).save(image)
    document = json.loads(file.read_text())
    boxes = [
        x | {"image_id": at} for at in range(count) for x in document["annotations"] if x["image_id"] == at % IMAGES
    ]
    document["images"] = [document["images"][at % IMAGES] | {"id": at} for at in range(count)]
    file.write_text(json.dumps(document | {"annotations": [x | {"id": at} for at, x in enumerate(boxes)]}))
    annotations, rows = data.read_boxes(file), []
    for box in (frame.boxes[0] for frame in annotations.listed):
        other = next(name for name in annotations.class_names if name != box.label)
        rows.append(box_columns(folder, box.id, np.array(box.box)) | label_columns(box.label, -1, other))
        rows[-1] |= {"class_doubt": 1.0, "grade_doubt": None, "occluded_fraction": None}
    places = [(at, 0) for at in range(count)]
    return BoxReview(rows, GRADE_BORDERS, annotations, places, np.zeros(count), [None] * count, [Blanks()] * count)


def opened(file: Path) -> tuple[float, float]:
    """The seconds until the first card is drawn, and the MB of the tab's own memory beyond an empty tab's, on Linux."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab, session = browser.new_page(), browser.new_browser_cdp_session()

        def memory() -> float:
            processes = session.send("SystemInfo.getProcessInfo")["processInfo"]
            states = (Path(f"/proc/{x['id']}/status").read_text() for x in processes if x["type"] == "renderer")
            return max(int(state.split("RssAnon:")[1].split()[0]) for state in states) * 1024 / 1e6

        empty, start = memory(), time.perf_counter()
        tab.goto(file.as_uri())
        tab.wait_for_selector("#selected", state="attached")
        tab.evaluate("new Promise(requestAnimationFrame)")
        return time.perf_counter() - start, memory() - empty


def page(setup: Setup) -> Iterator[Row]:
    if not shutil.which("chromium"):
        return
    with tempfile.TemporaryDirectory() as name:
        review, file = doubting(folder := Path(name), setup.doubts), Path(name, "review.html")
        file.write_text(review_page(review, queues_of(review, setup.doubts), folder), "utf-8")
        took, memory = min(opened(file) for _ in range(setup.rounds))
        cells = {"Seconds to open": took, "File, MB": file.stat().st_size / 1e6, "The tab's memory, MB": memory}
    yield "The audit's page", {"Doubts": f"{setup.doubts:,}"} | cells
