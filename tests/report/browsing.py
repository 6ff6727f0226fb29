"""Driving a report in a browser."""

from pathlib import Path
from xml.etree import ElementTree

from playwright.sync_api import expect

_PATIENCE = 120_000  # milliseconds, so that a busy machine fails no test
expect.set_options(timeout=_PATIENCE / 4)

# Scrolls to each panel as a reader would, waits for its figure, and returns the panels whose figures have no ink.
EMPTY_FIGURES = """async () => {
  const inked = (plot) => [...plot.querySelectorAll(".point, .hm image, .im image, .arrow, .dot")].some(
    (mark) => mark.getBoundingClientRect().width > 0);
  const drawn = (figure) => {
    const plots = [...figure.querySelectorAll(".cartesianlayer .subplot, .turnable")];
    return plots.length > 0 && plots.every(inked);
  };
  const pause = () => new Promise((go) => setTimeout(go, 10));
  const empty = [];
  for (const panel of document.querySelectorAll(".panel:not(#every-row)")) {
    const figure = panel.querySelector(".view:not([hidden]) .figure");
    panel.scrollIntoView();
    for (let tries = 0; figure && !drawn(figure) && tries < 3000; tries++) await pause();
    if (!figure || !drawn(figure)) empty.push(panel.id);
  }
  return empty;
}"""

# In the figures that are drawn within an element: the texts that are cut, or written over each other.
SPOILT_TEXTS = """(scope) => [...scope.querySelectorAll(".js-plotly-plot")].flatMap((plot) => {
  const frame = plot.getBoundingClientRect();
  const numbers = plot.closest("#evidence") ? ", .textpoint text" : "";
  const texts = [...plot.querySelectorAll(`.cartesianlayer [class$=tick] text, .infolayer text${numbers}`)]
    .map((text) => [text.textContent, text.getBoundingClientRect()]).filter(([words, box]) => words && box.width);
  const bar = plot.querySelector(".cbfill")?.getBoundingClientRect();
  if (bar) texts.push(["the colour bar", bar]);
  const meet = (a, b) =>
    Math.min(a.right, b.right) > Math.max(a.left, b.left) && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 3;
  const isCut = (box) => box.left < frame.left - 2 || box.right > frame.right + 2 || box.bottom > frame.bottom + 2;
  return texts.flatMap(([words, box], at) => [
    ...(isCut(box) ? [`cut: ${words}`] : []),
    ...texts.slice(0, at).filter(([, other]) => meet(box, other)).map(([other]) => `${other} | ${words}`),
  ]).map((fault) => `${plot.closest(".panel").id}: ${fault}`);
})"""


class Report:
    def __init__(self, page, path):
        self.page, self.path, self.faults = page, path, []
        page.set_default_timeout(_PATIENCE)
        page.on("console", lambda message: message.type == "error" and self.faults.append(message.text))
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        local = ("file:", "data:", "blob:")
        page.on("request", lambda request: request.url.startswith(local) or self.faults.append(request.url))
        page.goto(path.as_uri())

    def empty_figures(self):
        return self.page.evaluate(EMPTY_FIGURES)

    def spoilt_texts(self, selector="main"):
        return self.page.locator(selector).evaluate(SPOILT_TEXTS)

    def plot(self, panel):
        """The traces and the layout that Plotly has drawn."""
        return self.shown(panel, ".js-plotly-plot").evaluate("({ data, layout }) => ({ data, layout })")

    def download(self, name):
        with self.page.expect_download() as download:
            self.page.get_by_role("link", name=name, exact=True).click()
        return Path(download.value.path()).read_bytes()

    def start_printing(self):
        self.page.set_viewport_size({"width": 688, "height": 800})  # A4, within its margins.
        self.page.emulate_media(media="print")
        self.page.evaluate("dispatchEvent(new Event('beforeprint'))")

    def choose_layer(self, layer):
        self.page.check(f'.bar input[value="{layer}"]')

    def choose(self, panel, choice):
        self.page.check(f'#{panel} input[value="{choice}"]')

    def shown(self, panel, selector):
        self.page.locator(f"#{panel}").scroll_into_view_if_needed()
        return self.page.locator(f"#{panel} .view:not([hidden]) {selector}")

    def save(self, panel):
        """The name of the saved file, and its root element."""
        with self.page.expect_download() as download:
            self.page.click(f"#{panel} .save")
        return download.value.suggested_filename, ElementTree.parse(download.value.path()).getroot()
