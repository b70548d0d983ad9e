// Line plots. The lines stretch with the page and the labels are plain text, so both stay sharp at any width.

import { el, svg } from "./dom.js";

export const compactNumber = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });

/** Round numbers from 0 to at least `most`. */
export function ticksTo(most, leastStep = 0) {
  const rough = Math.max((most || 1) / 4, leastStep);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((multiple) => multiple * unit >= rough);
  return Array.from({ length: Math.ceil((most || 1) / step - 1e-9) + 1 }, (_, index) => index * step);
}

/** A legend of `names`, each [name, kind]. A kind is the CSS class that gives a series its colour. */
export const legend = (names) =>
  el("ul", { class: "legend" }, names.map(([name, kind]) => el("li", { class: kind }, el("i"), name)));

/**
 * A line plot. `series` are {name, kind, points: [[x, y]]}. `x` is {label, low, high, ticks, show}, and `mark` an x to draw a line at.
 * `summary` says in words what the plot shows.
 */
export function plot({ title, summary, series, x, mark, leastStep, fills = false }) {
  const yTicks = ticksTo(Math.max(0, ...series.flatMap((line) => line.points.map(([, y]) => y))), leastStep);
  const xPercent = (value) => (100 * (value - x.low)) / (x.high - x.low || 1);
  const yPercent = (value) => 100 - (100 * value) / yTicks.at(-1);
  const path = (points) => points.map(([px, py]) => `${xPercent(px).toFixed(2)},${yPercent(py).toFixed(2)}`).join(" ");
  const closedAtZero = (points) => [[points[0][0], 0], ...points, [points.at(-1)[0], 0]];
  const lines = svg(
    "svg",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
    yTicks.map((y) => svg("line", { x1: 0, x2: 100, y1: yPercent(y), y2: yPercent(y) })),
    mark >= x.low && mark <= x.high && svg("line", { class: "mark", x1: xPercent(mark), x2: xPercent(mark), y1: 0, y2: 100 }),
    series.map(({ kind, points }) => [
      fills && points.length > 0 && svg("polygon", { class: kind, points: path(closedAtZero(points)) }),
      svg("polyline", { class: kind, points: path(points) }),
    ]),
  );
  const xTicks = x.ticks.filter((value) => value >= x.low && value <= x.high);
  return el(
    "figure",
    { class: "card" },
    el("figcaption", {}, el("h3", {}, title), series.length > 1 && legend(series.map((line) => [line.name, line.kind]))),
    el(
      "div",
      { class: "plot", role: "img", "aria-label": summary },
      lines,
      yTicks.map((y) => el("span", { class: "y", style: { top: `${yPercent(y)}%` } }, compactNumber(y))),
      xTicks.map((value) => el("span", { class: "x", style: { left: `${xPercent(value)}%` } }, (x.show ?? compactNumber)(value))),
    ),
    x.label && el("p", { class: "hint" }, x.label),
  );
}

/** A bar of `parts`, each [size, kind], within `total`. */
export const bar = (parts, total, summary) =>
  el(
    "div",
    { class: "bar", role: "img", "aria-label": summary },
    parts.map(([size, kind]) => size > 0 && el("i", { class: kind, style: { width: `${(100 * size) / total}%` } })),
  );

/** A tile for each of `rows`, which are [name, value, hint]. */
export const figures = (rows) =>
  rows.map(([name, value, hint]) => el("div", { class: "card" }, el("dt", {}, name), el("dd", {}, value), el("dd", { class: "hint" }, hint)));
