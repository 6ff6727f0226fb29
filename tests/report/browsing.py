"""Driving a report in a browser."""

from xml.etree import ElementTree

# Scrolls to each panel as a reader would, waits for its figure, and returns the panels whose figures have no ink.
_EMPTY_FIGURES = """async () => {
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


class Report:
    def __init__(self, page, path):
        self.page, self.path, self.faults = page, path, []
        page.set_default_timeout(15_000)
        page.on("console", lambda message: message.type == "error" and self.faults.append(message.text))
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        local = ("file:", "data:", "blob:")
        page.on("request", lambda request: request.url.startswith(local) or self.faults.append(request.url))
        page.goto(path.as_uri())

    def empty_figures(self):
        return self.page.evaluate(_EMPTY_FIGURES)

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
