// The memory view: what `treadle plan` would put on each device, and how that changes with the size of the KV pool.

import { $, el } from "../render/dom.js";
import { bytes, count } from "../render/numbers.js";
import { bar, figures, legend, plot } from "../render/plot.js";
import { copyable, ReportForm } from "./form.js";

const PARTS = [["weight_bytes", "weights", "s0"], ["pool_bytes", "KV pool", "s2"], ["compute_bytes", "compute", "s1"]];

/** One device's layers, with a bar of what fills its memory. */
function deviceBar(placement, report) {
  const isGpu = placement.gpu !== null;
  const parts = PARTS.map(([key, name, kind]) => [placement.parts[key], kind, name]);
  if (isGpu) parts.push([report.reserve_bytes, "spare", "reserve"]);
  const total = Math.max(placement.free_bytes ?? 0, parts.reduce((sum, [size]) => sum + size, 0));
  const amount = `${placement.layers} layers in ${bytes(placement.bytes)}${isGpu ? ` of ${bytes(placement.free_bytes)}` : ""}`;
  return [
    el("p", { class: "row" }, el("b", {}, isGpu ? `GPU ${placement.gpu}` : "CPU"), el("span", { class: "hint" }, amount)),
    bar(parts, total, amount),
    legend(parts.map(([size, kind, name]) => [`${name} ${bytes(size)}`, kind])),
  ];
}

function plots({ report, pools }) {
  const xOf = Math.log2;
  const [low, high] = [Math.min(xOf(pools[0].pool_tokens), xOf(report.pool_tokens)), Math.max(xOf(pools.at(-1).pool_tokens), xOf(report.pool_tokens))];
  const powersApart = Math.ceil((high - low) / 5);
  const x = {
    label: "Pool tokens; the upright line is this plan",
    low,
    high,
    ticks: Array.from({ length: Math.ceil(high) + 1 }, (_, power) => power).filter((power) => power % powersApart === 0),
    show: (power) => `${2 ** (power % 10)}${["", "K", "M", "G"][Math.floor(power / 10)]}`,
  };
  const line = (name, kind, value) => ({ name, kind, points: pools.map((pool) => [xOf(pool.pool_tokens), value(pool)]) });
  const summaryOf = (value) => pools.map((pool) => `${count(pool.pool_tokens)} tokens: ${value(pool)}`).join("; ");
  const shared = { x, mark: xOf(report.pool_tokens) };
  const layers = { title: "Layers on the GPUs", summary: summaryOf((pool) => pool.gpu_layers), leastStep: 1, fills: true };
  const memory = [line("in all", "s0", (pool) => pool.bytes / 2 ** 30), line("on the GPUs", "s1 lined", (pool) => pool.gpu_bytes / 2 ** 30)];
  const hasGpu = pools.some((pool) => pool.gpu_layers);
  return el(
    "div",
    { class: "pair" },
    hasGpu && plot({ ...shared, ...layers, series: [line("layers", "s0", (pool) => pool.gpu_layers)] }),
    plot({ ...shared, title: "Memory, in GiB", summary: summaryOf((pool) => bytes(pool.bytes)), series: memory.slice(0, hasGpu ? 2 : 1) }),
  );
}

function draw(reply) {
  const { report, flags } = reply;
  const tiles = [
    ["GPU layers", count(report.gpu_layers), `of ${report.total_layers}`],
    ["Pool", count(report.pool_tokens), "tokens, shared"],
    ["Request", count(report.request_tokens), "tokens at most"],
    ["Slots", count(report.slots), "requests at once"],
  ];
  return [
    el("dl", { class: "figures" }, figures(tiles)),
    el(
      "div",
      { class: "card" },
      report.problem && el("p", { class: "error" }, `It would not start: ${report.problem}.`),
      report.placement.map((placement) => deviceBar(placement, report)),
      el("p", {}, report.reasons.join(" ")),
      el("h4", {}, "Flags for treadle serve"),
      flags ? copyable(flags, "the flags") : el("p", { class: "hint" }, "None: this is what it does by itself."),
    ),
    plots(reply),
  ];
}

export const memoryView = (app) => new ReportForm(app, $("#memory"), { path: "console/plan", draw, needsAdmin: true });
