// Finding a table's rows by name, and marking them on the map.
"use strict";

const search = (() => {
  const MOST_SHOWN = 10;
  const tables = new WeakMap();
  // These letters have no accent that Unicode could take off.
  const PLAIN = { ł: "l", ø: "o", đ: "d", ð: "d", ħ: "h", ı: "i", ə: "e", ß: "ss", æ: "ae", œ: "oe", þ: "th" };
  // Zürich is found by "zurich", Łódź by "lodz", and Xi’an by "xi'an" or "xian".
  const folded = (text) =>
    text.normalize("NFKD").toLowerCase().replace(/[\p{M}'`‘’ʻʼʾʿ]/gu, "").replace(/./gu, (letter) => PLAIN[letter] ?? letter)
      .replace(/(?<=\p{L})[\p{Pd}\s]+(?=\p{L})/gu, " ");
  const query = (box) => box && [box.querySelector("[type=search]").value.trim(), box.querySelector("[type=checkbox]").checked];

  function tableOf(box) {
    if (!tables.has(box)) {
      const table = JSON.parse(box.querySelector("script").textContent);
      tables.set(box, { ...table, names: table.rows.map(([name]) => folded(name)) });
    }
    return tables.get(box);
  }

  // Rows with that very name are `found` alone, unless the reader asks for the `others` whose names contain it.
  function matches(box) {
    const [typed, withOthers] = query(box);
    const wanted = folded(typed);
    if (!wanted) return { found: [], others: 0 };
    const { rows, names } = tableOf(box);
    const exact = rows.filter((_, at) => names[at] === wanted);
    // The shortest names come first, since they match the most closely.
    const partial = rows.filter((_, at) => names[at] !== wanted && names[at].includes(wanted)).sort((a, b) => a[0].length - b[0].length);
    return { found: exact.length && !withOthers ? exact : [...exact, ...partial], others: exact.length && partial.length };
  }

  function list(box) {
    const [{ found, others }, { splits, error, note }] = [matches(box), tableOf(box)];
    const cells = (values) => (values.includes(null) ? "none" : values.join(", "));
    const lines = found.slice(0, MOST_SHOWN).map(([name, split, truth, predicted, off]) => {
      const texts = [name, splits[split], cells(truth), cells(predicted), ...(error ? [off === null ? "" : Number(off.toPrecision(3))] : [])];
      const line = document.createElement("tr");
      line.append(...texts.map((text, at) => Object.assign(document.createElement(at ? "td" : "th"), { textContent: text })));
      return line;
    });
    box.querySelector("tbody").replaceChildren(...lines);
    box.querySelector(".scroll").hidden = !lines.length;
    const count = found.length > MOST_SHOWN ? `These are ${MOST_SHOWN} of ${found.length} rows.` : found.length ? "" : "No row has that name.";
    const more = others ? `${others} other ${others === 1 ? "name contains" : "names contain"} it.` : "";
    box.querySelector("output").textContent = query(box)[0] ? [count, more, note].filter(Boolean).join(" ") : "";
    box.querySelector("[type=checkbox]").parentElement.hidden = !others;
  }

  // The map, with the rows that were found drawn over the rest.
  function marked(figure, box) {
    const found = box && tableOf(box).isPlace ? matches(box).found.slice(0, MOST_SHOWN).filter((row) => !row[2].includes(null)) : [];
    if (!found.length) return figure;
    const [plot] = figure.plots;
    const middle = (plot.xaxis.range[0] + plot.xaxis.range[1]) / 2;
    const [across, up] = [plot.xaxis, plot.yaxis].map(({ range }) => range[1] - range[0]);
    const labelled = [];
    const traces = found.map(([name, , truth, predicted]) => {
      const places = predicted.includes(null) ? [truth] : [truth, predicted];
      // A name that would be written over an earlier one is left to the table.
      const hasRoom = labelled.every(([north, east]) => Math.abs(east - truth[1]) > across / 4 || Math.abs(north - truth[0]) > up / 10);
      if (hasRoom) labelled.push(truth);
      return {
        x: places.map(([, east]) => east - 360 * Math.round((east - middle) / 360)), y: places.map(([north]) => north),
        mode: "lines+markers+text", text: [hasRoom ? name : "", ""], hovertext: [name, `${name}, as predicted`], textposition: "top center",
        textfont: { color: INK, weight: 700, size: 13, shadow: "auto" }, line: { color: INK, width: 2 }, meta: "found", cliponaxis: false,
        marker: { symbol: ["circle", "x"], color: [INK, MARKED], size: 11, opacity: 1, line: { color: WHITE, width: 1 } },
      };
    });
    const faded = plot.traces.map((trace) => (trace.meta === "coastlines" ? trace : { ...trace, opacity: 0.12 }));
    const widened = (axis, along) => {
      const values = [...axis.range, ...traces.flatMap((trace) => trace[along])];
      return { ...axis, range: [Math.min(...values), Math.max(...values)] };
    };
    const axes = { xaxis: widened(plot.xaxis, "x"), yaxis: widened(plot.yaxis, "y") };
    return { ...figure, plots: [{ ...plot, ...axes, traces: [...faded, ...traces] }] };
  }

  return { query, list, marked };
})();
