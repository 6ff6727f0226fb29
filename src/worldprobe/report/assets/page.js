// Keeping the reader's place: through links, Back, a reload, and a change of layer.
"use strict";

(() => {
  const bar = document.querySelector(".bar");
  const menu = bar.querySelector(".menu");
  const [radios, folds, links] = [".pills input", "main details", 'a[href^="#"]'].map((all) => [...document.querySelectorAll(all)]);
  const placesOf = (all, isOn) => all.flatMap((one, at) => (isOn(one) ? [at] : []));

  // Each entry of the browser's history holds the choices, the open tables, the scroll and the link that was followed.
  function remember(followed = history.state?.followed) {
    const [chosen, open] = [placesOf(radios, (one) => one.checked), placesOf(folds, (one) => one.open)];
    history.replaceState({ size: [radios.length, folds.length].join(), chosen, open, top: scrollY, followed }, "");
  }

  // A report that has been written again may have other parts, and then the old entry no longer fits it.
  function restore(state) {
    if (state?.size !== [radios.length, folds.length].join()) return false;
    for (const at of state.chosen) radios[at].checked = true;
    panels.showAll();
    folds.forEach((one, at) => (one.open = state.open.includes(at)));
    scrollTo(0, state.top);
    links[state.followed]?.focus({ preventScroll: true });
    return true;
  }

  function goToAnchor() {
    const target = document.getElementById(decodeURIComponent(location.hash.slice(1)));
    if (!target) return;
    target.tabIndex = -1;
    target.focus({ preventScroll: true });
    target.scrollIntoView();
  }

  document.addEventListener("click", (event) => {
    const link = event.target.closest('a[href^="#"]');
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    menu.open = false;
    remember(links.indexOf(link));
    history.pushState(null, "", link.getAttribute("href"));
    // A verdict's further figures open at its own layer and choice, and its evidence at the verdict itself.
    const ownLayer = [...bar.querySelectorAll("input")].find((input) => input.value === link.dataset.site);
    const choices = [...document.getElementById(decodeURIComponent(link.hash.slice(1))).querySelectorAll(".pills input")];
    const ownChoice = link.closest(".claim") ? choices[0] : choices.find((input) => input.value === link.dataset.choice);
    for (const input of [ownLayer, ownChoice].filter(Boolean)) input.checked = true;
    panels.showAll();
    goToAnchor();
    remember();
  });

  document.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || !menu.open) return;
    menu.open = false;
    menu.querySelector("summary").focus();
  });
  for (const kind of ["pointerdown", "focusin"]) {
    document.addEventListener(kind, (event) => (menu.open &&= menu.contains(event.target)));
  }

  // Panels above the window may change their height, so the first one in sight is held still.
  bar.addEventListener("change", () => {
    const held = [...document.querySelectorAll("main h2, .claim, .panel")].find((one) => one.getBoundingClientRect().bottom > bar.offsetHeight);
    const before = held?.getBoundingClientRect().top;
    panels.showAll();
    if (held) scrollBy(0, held.getBoundingClientRect().top - before);
  });

  // Safari refuses more than a hundred entries in a few seconds.
  let waiting;
  function rememberSoon() {
    clearTimeout(waiting);
    waiting = setTimeout(remember, 150);
  }
  addEventListener("scroll", rememberSoon, { passive: true });
  document.addEventListener("toggle", rememberSoon, true);
  document.addEventListener("change", () => remember());
  addEventListener("beforeunload", () => remember());
  addEventListener("popstate", (event) => restore(event.state) || goToAnchor());

  history.scrollRestoration = "manual";
  if (!restore(history.state)) {
    panels.showAll();
    goToAnchor();
  }
  const chosenLayer = bar.querySelector("input:checked")?.parentElement;
  if (chosenLayer) chosenLayer.parentElement.scrollLeft = chosenLayer.offsetLeft - chosenLayer.parentElement.offsetLeft;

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
