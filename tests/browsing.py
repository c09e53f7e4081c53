"""People at the page of doubts, in a real browser."""

import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright

needs_browser = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
MILLISECONDS_TO_LOOK = 450


class Tab:
    def __init__(self, page):
        self.page = page
        self.wait_for_the_script()

    def wait_for_the_script(self):
        self.page.wait_for_selector("#queues button")

    def reload(self):
        self.page.reload()
        self.wait_for_the_script()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def look(self):
        self.page.evaluate("new Promise(requestAnimationFrame)")
        self.page.wait_for_timeout(MILLISECONDS_TO_LOOK)

    def decide(self, key):
        self.look()
        self.press(key)

    def text(self, name):
        return self.page.inner_text(f"#{name}")

    def on_screen(self, x, y):
        """Where a pixel of the frame is shown."""
        script = "([x, y]) => new DOMPoint(x, y).matrixTransform(document.querySelector('svg').getScreenCTM()).toJSON()"
        point = self.page.evaluate(script, [x, y])
        return point["x"], point["y"]

    def drag(self, start, end):
        self.page.mouse.move(*self.on_screen(*start))
        self.page.mouse.down()
        self.page.mouse.move(*self.on_screen(*end), steps=2)
        self.page.mouse.up()

    def save(self, path):
        with self.page.expect_download() as download:
            self.press("s")
        download.value.save_as(path)
        return path

    def load(self, path):
        self.page.set_input_files("#file", path)
        self.page.wait_for_function("() => !document.querySelector('#file').value")
        return self.text("status")


class Person:
    """The tabs of one person share their storage."""

    def __init__(self, context, faults):
        self.context, self.faults = context, faults

    def open(self, path):
        page = self.context.new_page()
        for name in ("pageerror", "console", "dialog"):
            page.on(name, lambda event: self.faults.append(event))
        page.on("request", lambda one: one.url.startswith(("file:", "data:", "blob:")) or self.faults.append(one))
        page.goto(path.as_uri())
        return Tab(page)


@contextlib.contextmanager
def reviewers():
    """Yields a function that makes a `Person`. An error, a dialog or a request to the network fails the test."""
    faults = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield lambda: Person(browser.new_context(), faults)
        browser.close()
    assert not faults
