// The RoPE view: the calculator's methods for a context, with their flags and plots.

import { $, el } from "../render/dom.js";
import { count } from "../render/numbers.js";
import { plot, ticksTo } from "../render/plot.js";
import { copyable, ReportForm, table } from "./form.js";

const SERVERS = { treadle: "Treadle", "llama-server": "llama-server", koboldcpp: "KoboldCpp" };

let picked = null; // a method that the user chose in place of the recommended one

/** A table of the scaling methods, and the flags of the one that is chosen. */
function methods(report) {
  const flags = el("div", { class: "flags" });
  const choose = (method) =>
    flags.replaceChildren(
      ...Object.entries(method.flags).flatMap(([server, text]) => [
        el("h4", {}, SERVERS[server]),
        text ? copyable(text, `the flags for ${SERVERS[server]}`) : el("p", { class: "hint" }, "It has no flag for YaRN."),
      ]),
    );
  const rows = report.methods.map((method) => {
    const checked = method.name === (picked ?? report.recommended);
    if (checked) choose(method);
    const radio = el("input", { type: "radio", name: "method", checked, onchange: () => ((picked = method.name), choose(method)) });
    const badge = method.name === report.recommended && el("span", { class: "badge ready" }, "start here");
    const name = el("th", { scope: "row" }, el("label", { class: "check" }, radio, method.name, badge));
    return el("tr", {}, name, el("td", {}, count(method.freq_base)), el("td", {}, count(method.freq_scale, 6)));
  });
  return [table(["Method", "Base", "Scale"], rows), flags];
}

function plots({ report, slowdowns, bases }) {
  const kind = (name) => `s${report.methods.findIndex((method) => method.name === name)} lined`;
  const lastPair = Math.floor(report.head_dim / 2) - 1;
  const slowing = plot({
    title: "How many times slower each pair turns",
    summary: Object.entries(slowdowns).map(([name, factors]) => `${name}: ${count(factors[0], 2)} to ${count(factors.at(-1), 2)}`).join("; "),
    series: Object.entries(slowdowns).map(([name, factors]) => ({ name, kind: kind(name), points: factors.map((y, x) => [x, y]) })),
    x: { label: "Pair, from the fastest", low: 0, high: lastPair, ticks: ticksTo(lastPair, 1) },
  });
  const last = bases.at(-1);
  const growth = plot({
    title: "The base for each context",
    summary: `For ${count(last.ctx)} tokens, ntk needs ${count(last.ntk)} and gradient ${count(last.gradient)}`,
    series: ["ntk", "gradient"].map((name) => ({ name, kind: kind(name), points: bases.map((row) => [row.ctx, row[name]]) })),
    x: { label: "Tokens; the upright line is yours", low: bases[0].ctx, high: last.ctx, ticks: ticksTo(last.ctx) },
    mark: report.ctx,
  });
  return el("div", { class: "pair" }, slowing, growth);
}

function draw(reply) {
  const { report } = reply;
  const title = `Trained for ${count(report.trained_ctx)} tokens, with base ${count(report.base)} over ${report.head_dim} values`;
  const card = el("div", { class: "card" }, el("h3", {}, title), report.advice.map((sentence) => el("p", {}, sentence)), report.recommended && methods(report));
  return report.recommended ? [card, plots(reply)] : [card];
}

function suggestContext(model) {
  $("#rope [name=ctx]").value ||= Math.min(2 * model.meta.n_ctx_train, 2 ** 24);
}

export const ropeView = (app) => new ReportForm(app, $("#rope"), { path: "console/rope", draw, prepare: suggestContext });
