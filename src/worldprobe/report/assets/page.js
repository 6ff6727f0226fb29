// The choice of layer, each panel's own choice, and drawing figures only as they come near the window.
"use strict";

(() => {
  const KINDS = { plots: charts, space };
  const panels = [...document.querySelectorAll(".panel")];
  const near = new Set();
  const layerName = document.querySelector(".bar .pills")?.ariaLabel;
  const checked = (scope) => scope.querySelector(".pills input:checked")?.value;
  const figureOf = (element) => JSON.parse(element.nextElementSibling.textContent);
  const shownFigure = (panel) => panel.querySelector(".view:not([hidden]) .figure");

  function chosenLayer() {
    const value = checked(document.querySelector(".bar"));
    return value === undefined ? null : Number(value);
  }

  async function draw(panel) {
    const element = shownFigure(panel);
    const state = `${chosenLayer()} ${element?.clientWidth}`;
    if (!element?.clientWidth || element.dataset.drawn === state) return;
    element.dataset.drawn = state;
    const figure = figureOf(element);
    await KINDS[figure.kind].draw(element, figure, chosenLayer());
    element.style.height = "";
  }

  function show(panel) {
    const [layer, choice, old] = [String(chosenLayer()), checked(panel), shownFigure(panel)];
    const height = old?.offsetHeight;
    const open = new Map();
    const caption = (table) => table.querySelector("summary").firstChild.textContent;
    const tables = () => panel.querySelectorAll(".view:not([hidden]) .table");
    for (const table of tables()) open.set(caption(table), table.open);
    for (const view of panel.querySelectorAll(".view")) {
      view.hidden = (view.dataset.layer ?? layer) !== layer || (choice !== undefined && (view.dataset.choice ?? choice) !== choice);
    }
    for (const table of tables()) table.open = open.get(caption(table)) ?? table.open;

    const now = shownFigure(panel);
    if (old && old !== now) {
      // The next figure takes this one's height until it is drawn, so that the page does not jump.
      if (now) now.style.height = `${height}px`;
      if (old.dataset.drawn) KINDS[figureOf(old).kind].clear(old);
      delete old.dataset.drawn;
    }
    const tag = panel.querySelector(".tag");
    tag.hidden = !panel.querySelector(".view[data-layer]:not([hidden])");
    tag.textContent = `${layerName} ${layer}`;
    panel.querySelector(".save").hidden = !now;
    if (near.has(panel)) draw(panel);
  }

  async function save(panel) {
    const element = shownFigure(panel);
    const { layer, choice } = element.parentElement.dataset;
    const details = [choice, layer && `${layerName.toLowerCase()} ${layer}`].filter(Boolean);
    const subject = document.querySelector(".subject").textContent;
    const heading = `${panel.querySelector("h3").textContent} (${[subject, ...details].join("; ")})`;
    const figure = figureOf(element);
    const text = await KINDS[figure.kind].svg(element, figure, chosenLayer(), heading);
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([text], { type: "image/svg+xml" }));
    link.download = `${[panel.id, ...details].join("-").toLowerCase().replace(/[^a-z0-9]+/g, "-")}.svg`;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60000);
  }

  const approaching = new IntersectionObserver(
    (entries) => {
      for (const { target, isIntersecting } of entries) {
        near[isIntersecting ? "add" : "delete"](target);
        if (isIntersecting) draw(target);
      }
    },
    { rootMargin: "500px 0px" },
  );
  for (const panel of panels) {
    show(panel);
    approaching.observe(panel);
    panel.addEventListener("change", () => show(panel));
    panel.querySelector(".save").addEventListener("click", () => save(panel));
  }
  document.querySelector(".bar").addEventListener("change", () => panels.forEach(show));
  document.querySelector(".bar input:checked")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  addEventListener("resize", () => near.forEach(draw));
  addEventListener("beforeprint", () => panels.forEach(draw));

  // Inside a notebook's frame, a plain link to an anchor would load the notebook itself.
  document.addEventListener("click", async (event) => {
    const link = event.target.closest('a[href^="#"]');
    if (!link) return;
    event.preventDefault();
    // A verdict's evidence is at the verdict's own layer.
    [...document.querySelectorAll(".bar input")].find((input) => input.value === link.dataset.site)?.click();
    const section = document.getElementById(link.getAttribute("href").slice(1));
    // Figures just above the section would push it down if they were drawn after the jump.
    await Promise.all([...(section.previousElementSibling?.querySelectorAll(".panel") ?? [])].slice(-2).map(draw));
    section.scrollIntoView();
  });

  const reading = new IntersectionObserver(
    (entries) => {
      for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
        for (const link of document.querySelectorAll("nav a")) {
          link.ariaCurrent = link.getAttribute("href") === `#${target.id}` ? "true" : null;
        }
      }
    },
    { rootMargin: "-15% 0px -84% 0px" },
  );
  document.querySelectorAll("section").forEach((section) => reading.observe(section));
})();
