import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.report.browsing import Report
from worldprobe.report.page import render_page
from worldprobe.store.folder import read_run

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@pytest.fixture(scope="session")
def run(smoke_run):
    return read_run(smoke_run)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if "CI" in os.environ else pytest.skip)("These tests need chromium on the PATH.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def open_report(browser, tmp_path):
    """Opens a run's report, and fails the test if the page logs an error or asks the network for anything."""
    opened = []

    def open_one(run, width=1280):
        path = tmp_path / f"report{len(opened)}.html"
        path.write_text(render_page(run), encoding="utf-8")
        opened.append(Report(browser.new_page(viewport={"width": width, "height": 800}, offline=True), path))
        return opened[-1]

    yield open_one
    for report in opened:
        report.page.close()
    assert [fault for report in opened for fault in report.faults] == []
