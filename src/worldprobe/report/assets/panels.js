// Which view each panel shows. A figure gets its height at once, and is drawn only as it comes near the window.
"use strict";

const panels = (() => {
  const KINDS = { plots: charts, space };
  // What fits between the margins of A4 and of US letter, in pixels.
  const [PAPER_WIDTH, PAPER_HEIGHT] = [680, 780];
  const every = [...document.querySelectorAll(".panel")];
  const near = new Set();
  const dark = matchMedia("(prefers-color-scheme: dark)");
  const layerName = document.querySelector(".bar .pills")?.ariaLabel;
  const checked = (scope) => scope.querySelector(".pills input:checked");
  const SHOWN_FIGURES = ".view:not([hidden]) .figure";
  const shownFigure = (panel) => panel.querySelector(SHOWN_FIGURES);
  const searchBeside = (element) => element.parentElement.querySelector(".search");
  const figureOf = (element) => search.marked(JSON.parse(element.nextElementSibling.textContent), searchBeside(element));
  let unfolded = null; // While printing: the tables that were opened for it.

  function chosenLayer() {
    const input = checked(document.querySelector(".bar"));
    return input ? Number(input.value) : null;
  }

  const lookOf = (element) => ({
    layer: chosenLayer(),
    ...(unfolded ? { width: PAPER_WIDTH, tallest: PAPER_HEIGHT, isDark: false } : { width: element.clientWidth, isDark: dark.matches }),
  });

  // Only a change of layer, width, colours or search calls for the work to be done again.
  function once(element, work, run) {
    const state = JSON.stringify([lookOf(element), search.query(searchBeside(element))]);
    if (!element.clientWidth || element.dataset[work] === state) return;
    element.dataset[work] = state;
    const figure = figureOf(element);
    run(KINDS[figure.kind], figure, lookOf(element));
  }

  function refresh(panel) {
    for (const element of panel.querySelectorAll(SHOWN_FIGURES)) {
      once(element, "sized", (kind, figure, look) => (element.style.height = unfolded ? "" : `${kind.height(figure, look)}px`));
      if (near.has(panel) || unfolded) once(element, "drawn", (kind, figure, look) => kind.draw(element, figure, look));
    }
  }

  // Paper has no buttons, so it gets every choice.
  function show(panel) {
    const [layer, choice] = [String(chosenLayer()), unfolded ? undefined : checked(panel)?.value];
    const open = new Map();
    const caption = (table) => table.querySelector("summary").firstChild.textContent;
    const tables = () => panel.querySelectorAll(".view:not([hidden]) .table");
    for (const table of tables()) open.set(caption(table), table.open);
    for (const view of panel.querySelectorAll(".view")) {
      view.hidden = (view.dataset.layer ?? layer) !== layer || (choice !== undefined && (view.dataset.choice ?? choice) !== choice);
    }
    for (const table of tables()) table.open = open.get(caption(table)) ?? table.open;

    for (const old of panel.querySelectorAll(".view[hidden] .figure[data-drawn]")) {
      KINDS[figureOf(old).kind].clear(old);
      delete old.dataset.drawn;
    }
    const tag = panel.querySelector(".tag");
    tag.hidden = !panel.querySelector(".view[data-layer]:not([hidden])");
    tag.textContent = `${layerName} ${chosenLayer()?.toLocaleString("en")}`;
    panel.querySelector(".save").hidden = !shownFigure(panel);
    refresh(panel);
  }

  async function save(panel) {
    const element = shownFigure(panel);
    const { layer, choice } = element.parentElement.dataset;
    const details = [choice, layer && `${layerName.toLowerCase()} ${layer}`].filter(Boolean);
    const subject = document.querySelector(".subject").textContent;
    const heading = `${panel.querySelector("h3").textContent} (${[subject, ...details].join("; ")})`;
    const caption = [...element.parentElement.querySelectorAll(":scope > .note")].map((note) => note.textContent.trim()).join(" ");
    const figure = figureOf(element);
    const text = await KINDS[figure.kind].svg(element, figure, heading, caption);
    const name = [panel.id, ...details].join("-").toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-");
    download(`${name}.svg`, new Blob([text], { type: "image/svg+xml" }));
  }

  // The list of all measurements stays folded, since it would fill dozens of pages and can be downloaded.
  function beforePrint() {
    unfolded ??= [...document.querySelectorAll("main details:not([open]):not(#every-row *)")];
    for (const details of unfolded) details.open = true;
    every.forEach(show);
    document.querySelectorAll(".view:not([hidden]) .table[open] table:not(.sheet)").forEach(sheets.cut);
  }

  function afterPrint() {
    for (const details of unfolded ?? []) details.open = false;
    unfolded = null;
    sheets.restore();
    const open = [...document.querySelectorAll(".table")].map((table) => [table, table.open]);
    every.forEach(show);
    for (const [table, wasOpen] of open) table.open = wasOpen;
  }

  const approaching = new IntersectionObserver(
    (entries) => {
      for (const { target, isIntersecting } of entries) {
        near[isIntersecting ? "add" : "delete"](target);
        if (isIntersecting) refresh(target);
      }
    },
    { rootMargin: "500px 0px" },
  );
  for (const panel of every) {
    approaching.observe(panel);
    panel.addEventListener("change", () => show(panel));
    panel.querySelector(".save").addEventListener("click", () => save(panel));
    for (const box of panel.querySelectorAll(".search")) {
      box.addEventListener("input", () => {
        search.list(box);
        refresh(panel);
      });
    }
  }
  addEventListener("resize", () => every.forEach(refresh));
  dark.addEventListener("change", () => every.forEach(refresh));
  addEventListener("beforeprint", beforePrint);
  addEventListener("afterprint", afterPrint);

  return { every, showAll: () => every.forEach(show) };
})();
