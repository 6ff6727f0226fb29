// Which view each panel shows. A figure gets its height at once, and is drawn only as it comes near the window.
"use strict";

const panels = (() => {
  const KINDS = { plots: charts, space };
  // What fits between the margins of A4 and of US letter, in pixels.
  const [PAPER_WIDTH, PAPER_HEIGHT] = [680, 800];
  const every = [...document.querySelectorAll(".panel")];
  const near = new Set();
  const dark = matchMedia("(prefers-color-scheme: dark)");
  const layerName = document.querySelector(".bar .pills")?.ariaLabel;
  const checked = (scope) => scope.querySelector(".pills input:checked");
  const shownFigure = (panel) => panel.querySelector(".view:not([hidden]) .figure");
  const searchBeside = (element) => element.parentElement.querySelector(".search");
  const figureOf = (element) => search.marked(JSON.parse(element.nextElementSibling.textContent), searchBeside(element));
  let unfolded = null; // While printing: the tables that were opened for it.

  function chosenLayer() {
    const input = checked(document.querySelector(".bar"));
    return input ? Number(input.value) : null;
  }

  const lookOf = (element) => ({
    width: unfolded ? PAPER_WIDTH : element.clientWidth, layer: chosenLayer(), isDark: dark.matches && !unfolded,
  });

  // Only a change of layer, width, colours or search calls for the work to be done again.
  function once(element, work, run) {
    const state = JSON.stringify([lookOf(element), searchBeside(element)?.querySelector("input").value]);
    if (!element.clientWidth || element.dataset[work] === state) return;
    element.dataset[work] = state;
    const figure = figureOf(element);
    run(KINDS[figure.kind], figure, lookOf(element));
  }

  function refresh(panel) {
    const element = shownFigure(panel);
    if (!element) return;
    once(element, "sized", (kind, figure, look) => (element.style.height = `${kind.height(figure, look)}px`));
    if (near.has(panel) || unfolded) once(element, "drawn", (kind, figure, look) => kind.draw(element, figure, look));
  }

  function show(panel) {
    const [layer, choice, old] = [String(chosenLayer()), checked(panel)?.value, shownFigure(panel)];
    const open = new Map();
    const caption = (table) => table.querySelector("summary").firstChild.textContent;
    const tables = () => panel.querySelectorAll(".view:not([hidden]) .table");
    for (const table of tables()) open.set(caption(table), table.open);
    for (const view of panel.querySelectorAll(".view")) {
      view.hidden = (view.dataset.layer ?? layer) !== layer || (choice !== undefined && (view.dataset.choice ?? choice) !== choice);
    }
    for (const table of tables()) table.open = open.get(caption(table)) ?? table.open;

    const now = shownFigure(panel);
    if (old?.dataset.drawn && old !== now) {
      KINDS[figureOf(old).kind].clear(old);
      delete old.dataset.drawn;
    }
    const tag = panel.querySelector(".tag");
    tag.hidden = !panel.querySelector(".view[data-layer]:not([hidden])");
    tag.textContent = `${layerName} ${chosenLayer()?.toLocaleString("en")}`;
    panel.querySelector(".save").hidden = !now;
    refresh(panel);
  }

  async function save(panel) {
    const element = shownFigure(panel);
    const { layer, choice } = element.parentElement.dataset;
    const details = [choice, layer && `${layerName.toLowerCase()} ${layer}`].filter(Boolean);
    const subject = document.querySelector(".subject").textContent;
    const heading = `${panel.querySelector("h3").textContent} (${[subject, ...details].join("; ")})`;
    const notes = [panel.querySelector(".reading"), ...element.parentElement.querySelectorAll(":scope > .note")];
    const caption = notes.map((note) => note.textContent.trim()).join(" ");
    const figure = figureOf(element);
    const text = await KINDS[figure.kind].svg(element, figure, chosenLayer(), heading, caption);
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([text], { type: "image/svg+xml" }));
    link.download = `${[panel.id, ...details].join("-").toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-")}.svg`;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60000);
  }

  // The list of all measurements stays folded, since it would fill dozens of pages and says where to find them.
  function beforePrint() {
    unfolded ??= [...document.querySelectorAll("main details:not([open]):not(#every-row *)")];
    for (const details of unfolded) details.open = true;
    every.forEach(refresh);
    for (const element of every.map(shownFigure).filter(Boolean)) {
      element.style.setProperty("--fit", Math.min(1, PAPER_HEIGHT / parseFloat(element.style.height)));
    }
  }

  function afterPrint() {
    for (const details of unfolded ?? []) details.open = false;
    unfolded = null;
    every.forEach(refresh);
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
