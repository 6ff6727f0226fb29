// Fits a figure's plots to the width at hand, and draws them as one Plotly figure.
"use strict";

const charts = (() => {
  const LINE = 15;
  const GAP = 22;
  const TICK_GAP = 10;
  const SAVED_WIDTH = 960;
  const AXIS = {
    fixedrange: true, ticks: "", zeroline: false, gridcolor: GRID, zerolinecolor: GRID, linecolor: FAINT, ticklabeloverflow: "allow",
  };

  // Plotly reads tags in any label. Everything that it gets passes through here, so text stays text.
  const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("\n", "<br>");

  // The width of the widest tick on an axis of numbers that has about so many steps.
  function tickWidth({ range = [0, 1000], tickformat = "" }, steps) {
    const isPercent = tickformat.includes("%");
    const ends = range.map((end) => end * (isPercent ? 100 : 1));
    const digits = Math.min(6, Math.max(0, -Math.floor(Math.log10(Math.abs(ends[1] - ends[0]) / steps))));
    return Math.max(...ends.map((end) => textWidth(end.toFixed(digits).replace("-", "−") + (isPercent ? "%" : ""))));
  }

  const labelWidth = (text) => Math.max(...text.split("\n").map((line) => textWidth(line)));
  // Named columns must all keep their names. Any other axis can spare some ticks.
  const hasNamedColumns = (axis) => axis.ticktext && axis.tickangle !== 0;

  // The room below a plot whose named columns are too narrow for their names, which are then turned upright.
  function uprightLabels({ xaxis }, width) {
    const widest = hasNamedColumns(xaxis) ? Math.max(0, ...xaxis.ticktext.map(labelWidth)) : 0;
    return widest && widest + 4 > width / xaxis.ticktext.length ? widest : 0;
  }

  // No more ticks along the x axis than have room for their labels.
  function fittedTicks(plot, width) {
    const axis = plot.xaxis;
    if (hasNamedColumns(axis)) return { tickangle: uprightLabels(plot, width) ? -90 : 0 };
    const values = axis.range ?? plot.traces.flatMap((trace) => trace.x ?? []);
    const range = [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];
    if (axis.ticktext) {
      const along = axis.type === "log" ? Math.log : Number;
      const [first, last] = (axis.type === "log" ? [axis.tickvals[0], axis.tickvals.at(-1)] : range).map(along);
      // An axis that Plotly fits to its points keeps a margin at each end.
      const pixels = ((axis.range ? 1 : 0.85) * width) / (last - first || 1);
      const kept = [];
      for (let at = axis.tickvals.length - 1; at >= 0; at--) {
        const apart = kept.length ? pixels * (along(axis.tickvals[kept[0]]) - along(axis.tickvals[at])) : Infinity;
        if (apart >= TICK_GAP + (labelWidth(axis.ticktext[at]) + labelWidth(axis.ticktext[kept[0] ?? at])) / 2) kept.unshift(at);
      }
      return { tickvals: kept.map((at) => axis.tickvals[at]), ticktext: kept.map((at) => axis.ticktext[at]) };
    }
    if (!(range[1] > range[0])) return {};
    const wanted = axis.nticks ?? 8;
    const steps = Math.max(1, Math.floor(width / (tickWidth({ ...axis, range }, axis.dtick ? 1 : wanted) + TICK_GAP)));
    if (axis.dtick) return { dtick: axis.dtick * Math.ceil((range[1] - range[0]) / axis.dtick / steps) };
    return { nticks: Math.min(wanted, steps), tickangle: 0 };
  }

  // The numbers that are written above their dots become a trace of their own, each moved to lie within the plot.
  function withFittedNumbers(trace, { range }, width) {
    if (trace.meta !== "numbered") return [trace];
    const unit = (range[1] - range[0]) / width;
    const x = trace.x.map((at, number) => {
      const half = (unit * textWidth(trace.text[number], 11)) / 2;
      return Math.max(range[0] + half, Math.min(at, range[1] - half));
    });
    const { y, text, textfont, legendgroup } = trace;
    const numbers = { mode: "text", x, y: y.map((at) => at - 0.1), text, textfont, legendgroup, textposition: "top center", cliponaxis: false, hoverinfo: "skip" };
    return [{ ...trace, mode: "markers" }, numbers];
  }

  // The legend is laid out here and not by Plotly, which cannot say how tall its own will be.
  function legendRows(entries, width) {
    const rows = [];
    let used = Infinity;
    for (const whole of entries) {
      const [first, ...rest] = wrap(whole.name, width - 80);
      const entry = { ...whole, name: rest.length ? `${first}…` : first };
      const needed = textWidth(entry.name) + 48;
      if (used + needed > width - 10) {
        rows.push([]);
        used = 0;
      }
      rows.at(-1).push(entry);
      used += needed;
    }
    return rows;
  }

  // Each plot's box in pixels, from the top left.
  function arrange(figure, width, top) {
    const { plots } = figure;
    const labels = plots.map((plot) => (plot.yaxis.ticktext ?? []).map((text) => wrap(text, Math.min(plots.length > 1 ? 230 : 340, 0.38 * width))));
    const widest = Math.max(0, ...labels.flat(2).map((line) => textWidth(line)));
    const isBare = (plot) => plot.yaxis.showticklabels === false;
    const numbers = plots.map((plot) => (isBare(plot) || plot.yaxis.ticktext ? 0 : Math.max(30, tickWidth(plot.yaxis, 7))));
    const gutter = (plots.every(isBare) ? 1 : Math.max(widest, ...numbers) + 12) + (plots.some((plot) => plot.yaxis.title) ? LINE + 4 : 0);
    const repeats = (at) => widest > 0 && String(labels[at]) === String(labels[at - 1]);
    const needsGutter = (column, columns) => !column || plots.some((_, at) => at % columns === column && !repeats(at));
    const gutters = (columns) => Array.from({ length: columns }, (_, column) => (needsGutter(column, columns) ? gutter : 0));
    const room = (columns) => (width - 14 - gutters(columns).reduce((a, b) => a + b) - GAP * (columns - 1)) / columns;
    let columns = Math.min(figure.columns, plots.length);
    while (columns > 1 && room(columns) < figure.narrowest) columns -= 1;
    const inner = plots[0].square ? Math.min(room(columns), 320) : room(columns);

    const boxes = [];
    for (let first = 0; first < plots.length; first += columns) {
      const row = plots.slice(first, first + columns);
      // A lone column's title may run over its labels too.
      const overhang = columns === 1 && !row[0].yaxis.title ? gutter : 0;
      const titles = row.map((plot) => wrap(plot.title, inner + overhang, 12.5, 600));
      top += LINE * Math.max(...titles.map((lines) => lines.length)) + 10;
      let left = 0;
      const heights = row.map((plot, column) => {
        const own = labels[first + column];
        const tallest = Math.max(0, ...own.map((lines) => lines.length));
        const height = plot.square ? inner : Math.max(plot.height ?? inner * plot.aspect, plot.aspect ? 0 : own.length * (tallest * LINE + 8));
        left += gutters(columns)[column];
        const named = gutters(columns)[column] > 0;
        boxes.push({ left, top, width: inner, height, title: titles[column], overhang, labels: own, named, gutter });
        left += inner + GAP;
        return height;
      });
      const tickLines = Math.max(1, ...row.flatMap((plot) => (plot.xaxis.ticktext ?? []).map((text) => text.split("\n").length)));
      top += Math.max(...heights) + (row[0].xaxis.showticklabels === false ? 8 : LINE * tickLines + 17) + (row[0].xaxis.title ? 18 : 0);
      top += Math.max(...row.map((plot) => uprightLabels(plot, inner)));
    }
    return { boxes, height: top };
  }

  function chosenLayer(layer) {
    return { type: "line", spans: "y", x0: layer, x1: layer, y0: 0, y1: 1, layer: "above", line: { color: MARKED, width: 1 } };
  }

  // `look` has the width, the chosen layer, whether the page is dark, and the `hidden` series. A saved figure also has
  // a `heading` and a `caption`, each as lines. On paper it has the `tallest` that a figure may be.
  function build(figure, { width, layer, isDark, hidden = [], heading = [], caption: below = [] }) {
    const isRuled = layer !== null && figure.plots.some((plot) => plot.layers);
    const rule = { name: `Layer ${layer}, chosen for the page`, mode: "lines", line: { color: MARKED, width: 1 } };
    const rows = legendRows([...figure.legend, ...(isRuled ? [rule] : [])], width);
    const start = heading.length ? heading.length * 18 + 10 : 0;
    const colourBar = start + rows.length * 21 + (figure.colours?.title ? LINE + 3 : 0);
    const { boxes, height: bottom } = arrange(figure, width, colourBar + (figure.colours ? 40 : 4));
    const height = bottom + below.length * (LINE + 1);
    const across = (pixels) => pixels / width;
    const down = (pixels) => Math.max(0, 1 - pixels / height);
    const caption = (lines, x, y, size, weight = 600) => ({
      text: lines.join("\n"), x: across(x), y: down(y), xref: "paper", yref: "paper", xanchor: "left",
      yanchor: "bottom", align: "left", showarrow: false, borderpad: 0, font: { size, color: INK, weight },
    });
    const layout = {
      width, height, margin: { l: 0, r: 0, t: 0, b: 0, autoexpand: false }, font: { family: FONT, size: 12, color: SOFT },
      hovermode: "closest", hoverlabel: { font: { family: FONT } }, dragmode: false, showlegend: rows.length > 0,
      shapes: [], annotations: [], paper_bgcolor: WHITE, plot_bgcolor: WHITE,
    };
    if (heading.length) layout.annotations.push(caption(heading, 0, start - 8, 14));
    if (below.length) layout.annotations.push(caption(below, 0, height - 2, 12, 400));
    const visible = (trace) => (hidden.includes(trace.legendgroup) ? "legendonly" : true);
    const data = [];
    figure.plots.forEach((plot, at) => {
      const box = boxes[at];
      const id = at ? at + 1 : "";
      const [x, y] = [`x${id}`, `y${id}`];
      const title = plot.xaxis.title && { title: { ...plot.xaxis.title, standoff: 6, font: { size: 12 } } };
      const ticks = box.labels.length && { ticktext: box.labels.map((lines) => lines.join("\n")), showticklabels: box.named };
      layout[`xaxis${id}`] = {
        ...AXIS, ...plot.xaxis, ...title, ...fittedTicks(plot, box.width),
        anchor: y, domain: [across(box.left), across(box.left + box.width)],
      };
      layout[`yaxis${id}`] = {
        ...AXIS, ...plot.yaxis, ...ticks, title: null, anchor: x, ticklabelstandoff: 5, domain: [down(box.top + box.height), down(box.top)],
      };
      layout.annotations.push(caption(box.title, box.left - box.overhang, box.top - 4, 12.5));
      if (plot.yaxis.title && box.named) {
        const beside = caption([plot.yaxis.title.text], box.left - box.gutter, box.top + box.height / 2, 12, 400);
        layout.annotations.push({ ...beside, textangle: -90, yanchor: "middle", font: { size: 12, color: SOFT } });
      }
      for (const { spans, name, ...shape } of [...(plot.shapes ?? []), ...(plot.layers && layer !== null ? [chosenLayer(layer)] : [])]) {
        layout.shapes.push({ layer: "below", ...shape, xref: spans === "x" ? `${x} domain` : x, yref: spans === "y" ? `${y} domain` : y });
      }
      const traces = plot.traces.flatMap((trace) => withFittedNumbers(trace, plot.xaxis, box.width));
      data.push(...traces.map((trace) => ({ hoverinfo: "text", ...trace, xaxis: x, yaxis: y, showlegend: false, visible: visible(trace) })));
    });
    rows.forEach((entries, at) => {
      const legend = at ? `legend${at + 1}` : "legend";
      layout[legend] = {
        orientation: "h", traceorder: "normal", x: 0, y: down(start + 21 * at - 3), yanchor: "top",
        bgcolor: "rgba(0,0,0,0)", itemclick: false, itemdoubleclick: false, font: { color: INK },
      };
      data.push(...entries.map((entry) => ({ ...entry, legend, x: [null], y: [null], showlegend: true, visible: visible(entry) })));
    });
    if (figure.colours) {
      const { tickformat, title, ...range } = figure.colours;
      if (title) layout.annotations.push(caption([title], 0.02 * width + 10, colourBar, 12, 400));
      const place = { x: 0.02, xanchor: "left", y: down(colourBar), yanchor: "top", ypad: 2, len: 220, lenmode: "pixels" };
      const colorbar = { orientation: "h", thickness: 9, outlinewidth: 0, nticks: 3, tickformat, ...place };
      layout.coloraxis = { colorscale: "Viridis", ...range, colorbar };
    }
    return { ...mapStrings({ data, layout }, (text) => escaped(shade(text, isDark))), rows };
  }

  const heightOf = (figure, look) => build({ ...figure, plots: figure.plots.map((plot) => ({ ...plot, traces: [] })) }, look).layout.height;

  // A plot with a band for each of its lines, as two plots with half of them each.
  function halves(plot) {
    const { tickvals, ticktext } = plot.yaxis;
    const middle = Math.ceil(tickvals.length / 2);
    return [[0, middle], [middle, tickvals.length]].map(([first, end]) => ({
      ...plot,
      height: (plot.height * (end - first)) / tickvals.length,
      yaxis: { ...plot.yaxis, range: [tickvals[end - 1] + 0.5, tickvals[first] - 0.5], tickvals: tickvals.slice(first, end), ticktext: ticktext.slice(first, end) },
    }));
  }

  // Figures that each fit on a sheet of paper at their full size, each with its own legend and axes.
  function onSheets(figure, look) {
    const fits = (plots) => heightOf({ ...figure, plots }, look) <= look.tallest;
    const isBanded = ({ yaxis: { tickvals = [] }, height }) => height && tickvals.length > 1 && tickvals[1] - tickvals[0] === 1;
    const cut = (plot) => (fits([plot]) || !isBanded(plot) ? [plot] : halves(plot).flatMap(cut));
    const parts = [];
    for (const plot of figure.plots.flatMap(cut)) {
      if (parts.length && fits([...parts.at(-1), plot])) parts.at(-1).push(plot);
      else parts.push([plot]);
    }
    return parts.map((plots) => ({ ...figure, plots }));
  }

  // For each figure's element, the series that the reader has hidden.
  const hiddenIn = new WeakMap();

  // Each entry of the legend that stands for a series becomes a button, for the pointer and the keyboard alike.
  function makeButtons(element, figure, look, rows) {
    const hidden = hiddenIn.get(element) ?? [];
    const groups = new Set(figure.plots.flatMap((plot) => plot.traces.map((trace) => trace.legendgroup)));
    const buttons = () => rows.flatMap((_, at) => [...element.querySelectorAll(`.legend${at ? at + 1 : ""}toggle`)]);
    buttons().forEach((button, at) => {
      const name = rows.flat()[at].legendgroup;
      if (!name || !groups.has(name)) return void (button.style.cursor = "default");
      const isShown = !hidden.includes(name);
      for (const pair of [["tabindex", 0], ["role", "button"], ["aria-label", name], ["aria-pressed", isShown]]) button.setAttribute(...pair);
      button.onclick = async () => {
        hiddenIn.set(element, isShown ? [...hidden, name] : hidden.filter((other) => other !== name));
        await draw(element, figure, look);
        buttons()[at].focus({ preventScroll: true });
      };
      button.onkeydown = (event) => {
        if (event.key !== "Enter" && event.key !== " ") return;
        event.preventDefault();
        button.onclick();
      };
    });
  }

  function clear(element) {
    for (const plot of [...element.querySelectorAll(".sheet"), element]) Plotly.purge(plot);
    element.replaceChildren();
  }

  async function draw(element, figure, look) {
    const hidden = hiddenIn.get(element);
    const plot = (where, { data, layout }) => Plotly.react(where, data, layout, { displayModeBar: false, showTips: false });
    if (look.tallest || element.querySelector(".sheet")) clear(element);
    if (look.tallest) {
      for (const part of onSheets(figure, look)) {
        const sheet = element.appendChild(Object.assign(document.createElement("div"), { className: "sheet" }));
        // Plotly finishes a plot later, and fails if printing has ended and the sheet is gone by then.
        plot(sheet, build(part, { ...look, hidden })).catch((error) => {
          if (sheet.isConnected) throw error;
        });
      }
      return;
    }
    const built = build(figure, { ...look, hidden });
    await plot(element, built);
    makeButtons(element, figure, look, built.rows);
  }

  return {
    height: heightOf,
    draw,
    clear,
    // A saved figure is laid out for a paper, whatever the window. It says what it shows, and nothing about this page.
    async svg(element, figure, heading, caption) {
      const hidden = hiddenIn.get(element) ?? [];
      const shown = { ...figure, legend: figure.legend.filter((entry) => !hidden.includes(entry.legendgroup)) };
      const words = { heading: wrap(heading, SAVED_WIDTH - 20, 14, 600), caption: wrap(caption, SAVED_WIDTH - 20) };
      const { data, layout } = build(shown, { width: SAVED_WIDTH, layer: null, isDark: false, hidden, ...words });
      const address = await Plotly.toImage({ data, layout }, { format: "svg", width: SAVED_WIDTH, height: layout.height });
      return decodeURIComponent(address.slice(address.indexOf(",") + 1));
    },
  };
})();
