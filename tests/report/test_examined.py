"""The report of `examine`, in a browser."""

import torch

import worldprobe as wp
from tests.module.networks import STEPS, Recurrent
from worldprobe.store.folder import read_run


def test_every_figure_is_drawn_for_each_kind_of_truth(open_report, tmp_path):
    torch.manual_seed(0)
    moves = torch.randint(4, (160, STEPS))
    truth = {
        "shares": wp.Target(torch.eye(4)[moves, :3].add(0.2).cumsum(dim=1).softmax(dim=2), per_step=True),
        "board": wp.Target(torch.stack([moves % 2, moves // 2], dim=2)[:, :, None], per_step=True, kind="class"),
    }

    def loss(outputs, truth):
        return (outputs[..., :3] - truth["shares"]).square().sum(dim=2)

    results = wp.examine(Recurrent(), moves, truth, loss=loss, sites="rnn", twins=1, out=tmp_path / "run")
    report = open_report(read_run(results.path))
    assert report.empty_figures() == []
    assert report.page.locator(".panel:not(#every-row)").count() >= 8
    assert "expect at most" in report.page.inner_text("body")
