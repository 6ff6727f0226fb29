import os
import shutil
from pathlib import Path

import pytest
import torch
from playwright.sync_api import sync_playwright

import worldprobe as wp
from tests.module.networks import STEPS, Recurrent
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


@pytest.fixture(scope="session")
def examined_run(tmp_path_factory):
    """Of a vector and a grid of classes at each step, with a loss."""
    torch.manual_seed(0)
    moves = torch.randint(4, (160, STEPS))
    truth = {
        "shares": wp.Target(torch.eye(4)[moves, :3].add(0.2).cumsum(dim=1).softmax(dim=2), per_step=True),
        "board": wp.Target(torch.stack([moves % 2, moves // 2], dim=2)[:, :, None], per_step=True, kind="class"),
    }

    def loss(outputs, truth):
        return (outputs[..., :3] - truth["shares"]).square().sum(dim=2)

    folder = tmp_path_factory.mktemp("runs") / "examined"
    return wp.examine(Recurrent(), moves, truth, loss=loss, sites="rnn", twins=1, out=folder).path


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

    def open_one(run, width=1280, **options):
        """`run` may also be the path of a page."""
        path = run if isinstance(run, Path) else tmp_path / f"report{len(opened)}.html"
        if path is not run:
            path.write_text(render_page(run), encoding="utf-8")
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
        opened.append(Report(page, path))
        return opened[-1]

    yield open_one
    for report in opened:
        report.page.close()
    assert [fault for report in opened for fault in report.faults] == []
