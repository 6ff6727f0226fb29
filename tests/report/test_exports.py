"""Figures, tables and summaries from code."""

import io
import re
from dataclasses import replace

import numpy as np
import pytest
from matplotlib import rc_context
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.collections import PathCollection

import worldprobe as wp
from tests.tables import holding, towns
from worldprobe.api.results import Results
from worldprobe.report.latex import escaped
from worldprobe.store.folder import read_run


def points_of(axes):
    return np.concatenate([one.get_offsets().data for one in axes.collections if isinstance(one, PathCollection)])


def leads_in(axes):
    """Each has its number written above it."""
    return [text.xy[0] for text in axes.texts]


def test_a_claims_figure_has_its_verdicts_numbers(examined_run, tmp_path):
    results = wp.load_run(examined_run)
    verdict, figure = results.verdicts["shares_learned"], results.plot("shares_learned")
    *leads, scores = figure.axes
    assert sorted(points_of(scores)[:, 0]) == pytest.approx(sorted(one["value"] for one in verdict["figures"]))
    drawn = [(lead, axes.lines[0].get_xdata()[0]) for axes in leads for lead in leads_in(axes)]
    assert sorted(drawn) == sorted((one["effect"], one["smallest"]) for one in verdict["comparisons"])
    assert figure.get_figwidth() == 3.4
    figure.savefig(tmp_path / "claim.pdf")
    assert b"/Type3" not in (tmp_path / "claim.pdf").read_bytes()


def test_a_figure_in_a_pdf_of_several_pages_has_no_text_that_its_fonts_cannot_show(examined_run):
    figure = wp.load_run(examined_run).plot("shares_decodable")
    for kind in (3, 42):
        file = io.BytesIO()
        with rc_context({"pdf.fonttype": kind, "pdf.compression": 0}), PdfPages(file) as pages:
            pages.savefig(figure)
        assert b"/Type3" not in file.getvalue()
        assert (b"] TJ" in file.getvalue()) == (kind == 42), "without TrueType fonts the text is drawn as outlines"


def test_a_targets_figure_has_its_predictions(table_run):
    results = wp.load_run(table_run)
    test = results.predictions.query("split == 'test'")
    drawn = points_of(results.plot(read_run(table_run).record["table"]["targets"][0]["name"]).axes[0])
    wanted = np.concatenate([test[[f"{side}_lon", f"{side}_lat"]] for side in ("predicted", "true")])
    assert np.sort(drawn, axis=0) == pytest.approx(np.sort(wanted, axis=0), abs=1e-3)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.thorough
def test_every_kind_of_figure_is_drawn(examined_run, table_run, agent_run):
    wanted = {
        examined_run: ["shares", "board"],
        table_run: ["founded", "=zone"],
        agent_run: ["sites", "dreams", "memory"],
    }
    for folder, names in wanted.items():
        for name in names:
            figure = wp.load_run(folder).plot(name)
            assert figure._repr_png_().startswith(b"\x89PNG")
            assert all(axes.has_data() for axes in figure.axes)


def test_what_cannot_be_drawn_says_why(table_run):
    results = wp.load_run(table_run)
    with pytest.raises(wp.InputError, match="Did you mean founded"):
        results.plot("foundd")
    with pytest.raises(wp.InputError, match=r"not run\. This needs a column of right answers"):
        results.plot("founded_needed")


def test_the_latex_table_has_a_row_for_each_claim_and_keeps_text_as_text(examined_run):
    run = read_run(examined_run)
    verdicts = run.record["verdicts"] | {"50% & $more": run.record["verdicts"]["shares_decodable"]}
    latex = Results(replace(run, record=run.record | {"verdicts": verdicts})).to_latex()
    rows = [re.split(r" (?<!\\)& ", line) for line in latex.splitlines() if line.endswith(r"\\")]
    assert [row[1] for row in rows[1:]] == [one["verdict"] for one in verdicts.values()]
    assert rows[-1][0] == r"50\% \& \$more"
    assert float(rows[1][5].split()[0]) == pytest.approx(verdicts["shares_decodable"]["effect"], abs=0.005)
    assert latex.isascii()


@pytest.mark.parametrize(
    ("text", "latex"),
    [
        ("θ and Δ²", r"$\theta$ and $\Delta$\textsuperscript{2}"),
        ("θ\N{COMBINING DOT ABOVE}", r"$\dot{\theta}$"),
        ("x<0 | y≥1", r"x$<$0 $|$ y$\geq$1"),
        ("[m] a_b--c", r"{[}m] a\_b-{}-c"),
        ("Łódź, 5 µm", r"\L{}\'{o}d\'{z}, 5 $\mu$m"),
        ("位\n\\", r"$\langle$U+4F4D$\rangle$ $\backslash$"),
    ],
)
def test_any_name_becomes_latex_that_prints_it(text, latex):
    assert escaped(text) == latex


def test_the_methods_are_the_runs_own(agent_run, table_run):
    agent, table = (wp.load_run(folder).methods for folder in (agent_run, table_run))
    assert all(words in agent for words in ("3 for training", "the sum of the actions", "Nonaka", "“causal”"))
    assert all(words in table for words in ("test rows", "the inputs so far", "Gurnee", "0.02 over"))
    assert "the pixels" not in table


def test_a_notebook_gets_a_small_summary_that_links_to_the_report(smoke_run, monkeypatch):
    monkeypatch.chdir(smoke_run.parent)
    summary = wp.load_run(smoke_run)._repr_html_()
    assert len(summary.encode()) < 500_000
    assert all(part in summary for part in ('href="smoke/report.html"', "Does it use it?", "data:image/png"))
    assert "<script" not in summary


def test_a_table_without_decode_has_a_report_whose_rate_maps_and_angles_have_ticks(tmp_path):
    table = towns(300)
    states = holding(table[["lat", "lon", "size"]])
    options = {"activations": states, "experiments": ["shape", "tuning"], "controls": False, "out": tmp_path}
    results = wp.probe(table, target=["lat", "lon", "size"], **options)
    assert results.verdicts["place_decodable"]["verdict"] == "not run"
    assert 'id="predicted"' not in results.report.read_text(encoding="utf-8")

    rate_map = results.plot("rate-maps", "place").axes[0]
    assert (rate_map.get_xlabel(), rate_map.get_ylabel()) == ("lon", "lat")
    assert min(len(rate_map.get_xticks()), len(rate_map.get_yticks())) > 2
    assert "90°" in [label.get_text() for label in results.plot("angles").axes[0].get_xticklabels()]
