"""The report of `examine`, in a browser."""


def test_every_figure_is_drawn_for_each_kind_of_truth(open_report, examined_run):
    report = open_report(examined_run / "report.html")
    assert report.empty_figures() == []
    assert report.page.locator(".panel:not(#every-row)").count() >= 8
    assert "expect at most" in report.page.inner_text("body")
