// Measuring and wrapping text, and the colours of a dark page. Every kind of figure uses these.
"use strict";

const FONT = 'system-ui, -apple-system, "Segoe UI", Roboto, Helvetica, Arial, sans-serif';
const [INK, SOFT, FAINT, GRID, WHITE, MARKED] = ["#1b2430", "#55606e", "#d5d9de", "#e8eaed", "#ffffff", "#D55E00"];
const ON_DARK = JSON.parse(document.getElementById("on-dark").textContent);
const ruler = document.createElement("canvas").getContext("2d");

function textWidth(text, size = 12, weight = 400) {
  ruler.font = `${weight} ${size}px ${FONT}`;
  return ruler.measureText(text).width;
}

function wrap(text, width, size = 12, weight = 400) {
  const fits = (line) => textWidth(line, size, weight) <= width;
  const lines = [];
  for (const word of text.split(" ")) {
    if (lines.length && fits(`${lines.at(-1)} ${word}`)) lines[lines.length - 1] += ` ${word}`;
    else if (fits(word)) lines.push(word);
    else {
      lines.push("");
      for (const letter of word) {
        if (lines.at(-1) && !fits(lines.at(-1) + letter)) lines.push("");
        lines[lines.length - 1] += letter;
      }
    }
  }
  return lines;
}

// A copy of plain data, with `change` made to each string in it.
function mapStrings(value, change) {
  if (typeof value === "string") return change(value);
  if (Array.isArray(value)) return value.map((inner) => mapStrings(inner, change));
  if (!value || typeof value !== "object") return value;
  return Object.fromEntries(Object.entries(value).map(([key, inner]) => [key, mapStrings(inner, change)]));
}

function shade(colour, isDark) {
  return isDark && Object.hasOwn(ON_DARK, colour) ? ON_DARK[colour] : colour;
}
