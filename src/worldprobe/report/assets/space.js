// Arrows and dots in three dimensions, projected to plain SVG so that they need no WebGL and can be saved.
"use strict";

const space = (() => {
  const START = { yaw: -0.55, pitch: 0.35 };
  const KEYS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
  // Shared by all views, so that another layer or condition is seen from the same side.
  const camera = { ...START };
  const [NARROWEST, WIDEST, SAVED_WIDTH] = [300, 480, 960];
  let isDark = false;

  const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
  const less = (a, b, times = 1) => a.map((value, at) => value - times * b[at]);
  const length = (a) => Math.hypot(a[0], a[1], a[2]);

  function node(parent, tag, attributes, text) {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) {
      made.setAttribute(name, typeof value === "number" ? +value.toFixed(2) : shade(value, isDark));
    }
    if (text) made.textContent = text;
    parent?.append(made);
    return made;
  }

  // PCA's axes are arbitrary. This orthonormal basis turns the first pair upright, and keeps every angle.
  function upright(arrows) {
    const wishes = arrows.length < 6 ? [] : [[0, 1], [3, 2], [4, 5]].map(([a, b]) => less(arrows[a], arrows[b]));
    const basis = [];
    for (const wish of [...wishes, [0, 1, 0], [1, 0, 0], [0, 0, 1]]) {
      const rest = basis.reduce((left, axis) => less(left, axis, dot(left, axis)), wish);
      if (basis.length < 3 && length(rest) > 1e-3) basis.push(rest.map((value) => value / length(rest)));
    }
    return (point) => [dot(point, basis[1]), dot(point, basis[0]), dot(point, basis[2])];
  }

  function turned([x, y, z]) {
    const [cy, sy, cp, sp] = [Math.cos(camera.yaw), Math.sin(camera.yaw), Math.cos(camera.pitch), Math.sin(camera.pitch)];
    const depth = z * cy - x * sy;
    return [x * cy + z * sy, y * cp - depth * sp, y * sp + depth * cp];
  }

  function paintKey(svg, figure, width, top) {
    const entries = figure.sides.map((side) => ({ ...side, fill: side.colour }));
    if (figure.dots.length) {
      const { path } = figure.sides[4];
      entries.push({ name: "first object", colour: SOFT, fill: SOFT, path }, { name: "second object", colour: SOFT, fill: "none", path });
    }
    let [x, y] = [4, top + 12];
    for (const { name, colour, fill, path } of entries) {
      const needed = textWidth(name) + 32;
      if (x + needed > width) [x, y] = [4, y + 20];
      node(svg, "path", { d: path, fill, stroke: colour, transform: `translate(${x + 6} ${y})` });
      node(svg, "text", { x: x + 16, y: y + 4, fill: INK }, name);
      x += needed;
    }
    return y + 12;
  }

  function paintGlobe(svg, place) {
    for (let axis = 0; axis < 3; axis++) {
      const points = Array.from({ length: 72 }, (_, step) => {
        const point = [Math.cos((step * Math.PI) / 36), Math.sin((step * Math.PI) / 36)];
        point.splice(axis, 0, 0);
        return place(point).slice(0, 2).map((value) => value.toFixed(1));
      });
      node(svg, "polygon", { points: points.join(" "), fill: axis === 1 ? GRID : "none", "fill-opacity": 0.3, stroke: FAINT });
    }
  }

  function paintArrow(svg, [x0, y0], [x, y], colour) {
    const angle = (Math.atan2(y - y0, x - x0) * 180) / Math.PI;
    node(svg, "line", { class: "arrow", x1: x0, y1: y0, x2: x, y2: y, stroke: colour, "stroke-width": 3, "stroke-linecap": "round" });
    node(svg, "path", { d: "M5,0L-10,6V-6z", fill: colour, transform: `translate(${x} ${y}) rotate(${angle})` });
  }

  // Each label sits just past its arrow's tip, and steps down if that place is taken.
  function paintLabels(svg, tips, sides, [x0, y0], width) {
    const taken = [];
    for (const [at, [x, y]] of [...tips.entries()].sort((a, b) => a[1][1] - b[1][1])) {
      const [half, far] = [textWidth(sides[at].name, 14, 600) / 2, Math.hypot(x - x0, y - y0) || 1];
      const box = { half, x: x + ((x - x0) / far) * (half + 12), y: y + ((y - y0) / far) * 18 + 5 };
      box.x = Math.min(Math.max(box.x, half + 2), width - half - 2);
      while (taken.some((old) => Math.abs(old.x - box.x) < old.half + half + 4 && Math.abs(old.y - box.y) < 15)) box.y += 4;
      taken.push(box);
      const halo = { stroke: WHITE, "stroke-width": 4, "stroke-linejoin": "round", "paint-order": "stroke" };
      const type = { "text-anchor": "middle", "font-size": 14, "font-weight": 600, fill: INK };
      node(svg, "text", { x: box.x, y: box.y, ...type, ...halo }, sides[at].name);
    }
  }

  // Returns its height.
  function paintScene(svg, figure, width) {
    node(svg, "text", { x: 4, y: 14, "font-size": 13, "font-weight": 600, fill: INK }, figure.title);
    const top = paintKey(svg, figure, width, 20);
    const side = Math.min(width, WIDEST);
    const [stand, radius] = [upright(figure.arrows), side / 2 - 42];
    const place = (point) => {
      const [x, y, depth] = turned(point);
      return [width / 2 + radius * x, top + side / 2 - radius * y, depth];
    };
    // States and weights have unrelated scales, so the dots are fitted to the arrows' globe.
    const farthest = Math.max(1e-9, ...figure.dots.map(length));
    const [origin, tips] = [place([0, 0, 0]), figure.arrows.map((arrow) => place(stand(arrow)))];
    const marks = figure.dots.map(([x, y, z, which, hollow, name]) => {
      const [left, down, depth] = place(stand([x, y, z].map((value) => (1.1 * value) / farthest)));
      const { colour, path, name: where } = figure.sides[which];
      const look = { class: "dot", d: path, fill: hollow ? WHITE : colour, stroke: colour, opacity: 0.7 + 0.2 * depth };
      const transform = `translate(${left.toFixed(1)} ${down.toFixed(1)}) scale(${(0.8 + 0.2 * depth).toFixed(2)})`;
      return [depth, () => node(node(svg, "path", { ...look, transform }), "title", {}, `${name}: ${where}`)];
    });
    marks.push(...tips.map((tip, at) => [tip[2], () => paintArrow(svg, origin, tip, figure.sides[at].colour)]));
    paintGlobe(svg, place);
    for (const [, paintMark] of marks.sort((a, b) => a[0] - b[0])) paintMark();
    paintLabels(svg, tips, figure.sides, origin, width);
    return top + side;
  }

  // The scenes stand side by side where there is room. Returns the height of them all.
  function paint(svg, figure, look, heading = []) {
    isDark = look.isDark;
    svg.replaceChildren();
    node(svg, "rect", { width: "100%", height: "100%", fill: WHITE });
    heading.forEach((line, at) => node(svg, "text", { x: 4, y: 18 * at + 16, "font-size": 14, "font-weight": 600, fill: INK }, line));
    const columns = look.width >= NARROWEST * figure.scenes.length ? figure.scenes.length : 1;
    let [top, height] = [heading.length * 22, 0];
    figure.scenes.forEach((scene, at) => {
      const group = node(svg, "g", { class: "scene", transform: `translate(${((at % columns) * look.width) / columns} ${top})` });
      height = Math.max(height, top + paintScene(group, scene, look.width / columns));
      if (columns === 1) top = height;
    });
    const frame = { width: look.width, height, viewBox: `0 0 ${look.width} ${height}`, "font-family": FONT, "font-size": 12 };
    for (const [name, value] of Object.entries(frame)) svg.setAttribute(name, value);
    return height;
  }

  function draw(element, figure, look) {
    const label = "Relations and objects in three dimensions. The arrow keys turn the view, and Home resets it.";
    const svg = node(null, "svg", { class: "turnable", tabindex: 0, role: "application", "aria-label": label });
    const turn = (yaw, pitch) => {
      camera.yaw += yaw;
      camera.pitch = Math.min(Math.max(camera.pitch + pitch, -Math.PI / 2), Math.PI / 2);
      paint(svg, figure, look);
    };
    let last = null;
    svg.addEventListener("pointerdown", (event) => {
      svg.setPointerCapture(event.pointerId);
      last = event;
    });
    svg.addEventListener("lostpointercapture", () => (last = null));
    svg.addEventListener("pointermove", (event) => {
      if (!last) return;
      turn((event.clientX - last.clientX) / 120, (event.clientY - last.clientY) / 120);
      last = event;
    });
    svg.addEventListener("keydown", (event) => {
      if (event.key === "Home") Object.assign(camera, START);
      else if (!(event.key in KEYS)) return;
      event.preventDefault();
      turn(...(KEYS[event.key] ?? [0, 0]).map((step) => step * 0.12));
    });
    element.replaceChildren(svg);
    turn(0, 0);
  }

  return {
    height: (figure, look) => paint(node(null, "svg", {}), figure, look),
    draw,
    clear: (element) => element.replaceChildren(),
    svg(element, figure, heading) {
      const svg = node(null, "svg", {});
      paint(svg, figure, { width: SAVED_WIDTH, isDark: false }, wrap(heading, SAVED_WIDTH - 10, 14, 600));
      return new XMLSerializer().serializeToString(svg);
    },
  };
})();
