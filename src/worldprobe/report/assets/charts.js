// Fits a figure's plots to the width at hand, and draws them as one Plotly figure.
"use strict";

const charts = (() => {
  const LINE = 15;
  const GAP = 22;
  const SAVED_WIDTH = 960;
  const AXIS = {
    fixedrange: true, ticks: "", zeroline: false, gridcolor: GRID, zerolinecolor: GRID, linecolor: FAINT, ticklabeloverflow: "allow",
  };

  // Plotly reads tags in any label. Everything that it gets passes through here, so text stays text.
  const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("\n", "<br>");

  // The room below a plot whose named columns are too narrow for their names, which are then turned upright.
  function uprightLabels(plot, width) {
    const widest = Math.max(0, ...(plot.xaxis.ticktext ?? []).map((text) => textWidth(text)));
    return widest && widest + 4 > width / plot.xaxis.ticktext.length && plot.xaxis.type !== "log" ? widest : 0;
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
    const gutter = plots[0].square ? 1 : Math.max(42, widest + 12);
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
      const overhang = columns === 1 ? gutter : 0;
      const titles = row.map((plot) => wrap(plot.title, inner + overhang, 12.5, 600));
      top += LINE * Math.max(...titles.map((lines) => lines.length)) + 10;
      let left = 0;
      const heights = row.map((plot, column) => {
        const own = labels[first + column];
        const tallest = Math.max(0, ...own.map((lines) => lines.length));
        const height = plot.square ? inner : Math.max(plot.height ?? inner * plot.aspect, own.length * (tallest * LINE + 8));
        left += gutters(columns)[column];
        const named = gutters(columns)[column] > 0;
        boxes.push({ left, top, width: inner, height, title: titles[column], overhang, labels: own, named });
        left += inner + GAP;
        return height;
      });
      top += Math.max(...heights) + (row[0].square ? 8 : row[0].xaxis.title ? 50 : 32);
      top += Math.max(...row.map((plot) => uprightLabels(plot, inner)));
    }
    return { boxes, height: top };
  }

  function chosenLayer(layer) {
    return { type: "line", spans: "y", x0: layer, x1: layer, y0: 0, y1: 1, layer: "above", line: { color: MARKED, width: 1 } };
  }

  // `look` has the width, the chosen layer, whether the page is dark, and the `hidden` series. A saved figure also has
  // a `heading` and a `caption`, each as lines.
  function build(figure, { width, layer, isDark, hidden = [], heading = [], caption: below = [] }) {
    const isRuled = layer !== null && figure.plots.some((plot) => plot.layers);
    const rule = { name: `Layer ${layer}, chosen for the page`, mode: "lines", line: { color: MARKED, width: 1 } };
    const rows = legendRows([...figure.legend, ...(isRuled ? [rule] : [])], width);
    const start = heading.length ? heading.length * 18 + 10 : 0;
    const { boxes, height: bottom } = arrange(figure, width, start + rows.length * 21 + (figure.colours ? 40 : 4));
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
        ...AXIS, ...plot.xaxis, ...title, ...(plot.xaxis.ticktext && { tickangle: uprightLabels(plot, box.width) ? -90 : 0 }),
        anchor: y, domain: [across(box.left), across(box.left + box.width)],
      };
      layout[`yaxis${id}`] = {
        ...AXIS, ...plot.yaxis, ...ticks, anchor: x, ticklabelstandoff: 5, domain: [down(box.top + box.height), down(box.top)],
      };
      layout.annotations.push(caption(box.title, box.left - box.overhang, box.top - 4, 12.5));
      for (const { spans, ...shape } of [...(plot.shapes ?? []), ...(plot.layers && layer !== null ? [chosenLayer(layer)] : [])]) {
        layout.shapes.push({ layer: "below", ...shape, xref: spans === "x" ? `${x} domain` : x, yref: spans === "y" ? `${y} domain` : y });
      }
      data.push(...plot.traces.map((trace) => ({ hoverinfo: "text", ...trace, xaxis: x, yaxis: y, showlegend: false, visible: visible(trace) })));
    });
    rows.forEach((entries, at) => {
      const legend = at ? `legend${at + 1}` : "legend";
      layout[legend] = {
        orientation: "h", traceorder: "normal", x: 0, y: down(start + 21 * at - 3), yanchor: "top",
        bgcolor: "rgba(0,0,0,0)", itemdoubleclick: false, font: { color: INK },
      };
      data.push(...entries.map((entry) => ({ ...entry, legend, x: [null], y: [null], showlegend: true, visible: visible(entry) })));
    });
    if (figure.colours) {
      const { tickformat, ...range } = figure.colours;
      const place = { x: 0.02, xanchor: "left", y: down(start), yanchor: "top", ypad: 2, len: 220, lenmode: "pixels" };
      const colorbar = { orientation: "h", thickness: 9, outlinewidth: 0, nticks: 3, tickformat, ...place };
      layout.coloraxis = { colorscale: "Viridis", ...range, colorbar };
    }
    return mapStrings({ data, layout }, (text) => escaped(shade(text, isDark)));
  }

  // The names of the series that the reader has clicked away.
  function hiddenIn(element, figure) {
    const groups = (element.data ?? []).filter((trace) => trace.visible === "legendonly").map((trace) => trace.legendgroup);
    return figure.legend.map((entry) => entry.legendgroup).filter((name) => groups.includes(escaped(name)));
  }

  return {
    height: (figure, look) => build({ ...figure, plots: figure.plots.map((plot) => ({ ...plot, traces: [] })) }, look).layout.height,
    draw(element, figure, look) {
      const { data, layout } = build(figure, { ...look, hidden: hiddenIn(element, figure) });
      return Plotly.react(element, data, layout, { displayModeBar: false, showTips: false });
    },
    clear: (element) => Plotly.purge(element),
    // A saved figure is laid out for a page, whatever the window, and says what it shows.
    async svg(element, figure, layer, heading, caption) {
      const hidden = hiddenIn(element, figure);
      const shown = { ...figure, legend: figure.legend.filter((entry) => !hidden.includes(entry.legendgroup)) };
      const words = { heading: wrap(heading, SAVED_WIDTH - 20, 14, 600), caption: wrap(caption, SAVED_WIDTH - 20) };
      const whole = build(shown, { width: SAVED_WIDTH, layer, isDark: false, hidden, ...words });
      const address = await Plotly.toImage(whole, { format: "svg", width: SAVED_WIDTH, height: whole.layout.height });
      return decodeURIComponent(address.slice(address.indexOf(",") + 1));
    },
  };
})();
