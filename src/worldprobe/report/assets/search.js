// Finding a table's rows by name, and marking them on the map.
"use strict";

const search = (() => {
  const MOST_SHOWN = 10;
  const tables = new WeakMap();
  // Lyon is found by "lyon", and Zürich by "zurich".
  const folded = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();

  function tableOf(box) {
    if (!tables.has(box)) {
      const table = JSON.parse(box.querySelector("script").textContent);
      tables.set(box, { ...table, names: table.rows.map(([name]) => folded(name)) });
    }
    return tables.get(box);
  }

  // The shortest names come first, since they match the most closely.
  function matches(box) {
    const wanted = folded(box.querySelector("input").value.trim());
    if (!wanted) return [];
    const { rows, names } = tableOf(box);
    return rows.filter((_, at) => names[at].includes(wanted)).sort((a, b) => a[0].length - b[0].length);
  }

  function list(box) {
    const [found, { splits, error, note }] = [matches(box), tableOf(box)];
    const cells = (values) => (values.includes(null) ? "none" : values.join(", "));
    const lines = found.slice(0, MOST_SHOWN).map(([name, split, truth, predicted, off]) => {
      const texts = [name, splits[split], cells(truth), cells(predicted), ...(error ? [off === null ? "" : Number(off.toPrecision(3))] : [])];
      const line = document.createElement("tr");
      for (const text of texts) line.insertCell().textContent = text;
      return line;
    });
    box.querySelector("tbody").replaceChildren(...lines);
    box.querySelector(".scroll").hidden = !lines.length;
    const count = found.length > MOST_SHOWN ? `These are ${MOST_SHOWN} of ${found.length} rows.` : found.length ? "" : "No row has that name.";
    box.querySelector("output").textContent = box.querySelector("input").value.trim() ? `${count} ${note}` : "";
  }

  // The map, with the rows that were found drawn over the rest.
  function marked(figure, box) {
    const found = box && tableOf(box).isPlace ? matches(box).slice(0, MOST_SHOWN).filter((row) => !row[2].includes(null)) : [];
    if (!found.length) return figure;
    const [plot] = figure.plots;
    const middle = (plot.xaxis.range[0] + plot.xaxis.range[1]) / 2;
    const traces = found.map(([name, , truth, predicted]) => {
      const places = predicted.includes(null) ? [truth] : [truth, predicted];
      return {
        x: places.map(([, east]) => east - 360 * Math.round((east - middle) / 360)), y: places.map(([north]) => north),
        mode: "lines+markers+text", text: [name, ""], hovertext: [name, `${name}, as predicted`], textposition: "top center",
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

  return { list, marked };
})();
