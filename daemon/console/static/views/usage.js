// The Usage view: calls and tokens by key, user, model or day.

import { fetchJson } from "../api/client.js";
import { $, el, setText } from "../render/dom.js";
import { count } from "../render/numbers.js";
import { table } from "./form.js";

const COUNTS = { calls: "Calls", prompt_tokens: "Prompt tokens", cached_tokens: "Of those cached", generated_tokens: "Generated" };
const MAX_SHOWN_ROWS = 500;
const DAY_MS = 86_400_000;

const tokensOf = (row) => row.prompt_tokens + row.generated_tokens;

/** The latest days come first, or else the largest users. */
function usageTable(rows, fields) {
  if (!rows.length) return [el("p", { class: "hint" }, "Nothing was used in that time.")];
  const sorted = fields[0] === "day" ? rows.toReversed() : rows.toSorted((a, b) => tokensOf(b) - tokensOf(a));
  const line = (names, countOf) => el("tr", {}, [...names, ...Object.keys(COUNTS).map((name) => count(countOf(name)))].map((text) => el("td", {}, text)));
  const lines = sorted.slice(0, MAX_SHOWN_ROWS).map((row) => line(fields.map((field) => row[field] || "–"), (name) => row[name]));
  const total = line(fields.map((_, index) => (index ? "" : "Total")), (name) => rows.reduce((sum, row) => sum + row[name], 0));
  const headings = [...fields.map((field) => field[0].toUpperCase() + field.slice(1)), ...Object.values(COUNTS)];
  const note = rows.length > MAX_SHOWN_ROWS ? [el("p", { class: "hint" }, `The first ${MAX_SHOWN_ROWS} of ${count(rows.length)} rows are shown.`)] : [];
  return [table(headings, [...lines, total]), ...note];
}

export class UsageView {
  #app;
  #form = $("#usage form");
  #loads = 0;

  constructor(app) {
    this.#app = app;
    this.#form.addEventListener("change", () => this.show());
  }

  async show() {
    const { session, keyDialog } = this.#app;
    const load = ++this.#loads;
    if (!keyDialog.guard($("#usage"))) return $("#usage .result").replaceChildren();
    const { by, days } = Object.fromEntries(new FormData(this.#form));
    const since = days && new Date(Date.now() - (days - 1) * DAY_MS).toISOString().slice(0, 10);
    const reply = await fetchJson(`usage?${new URLSearchParams({ by, since })}`, { key: session.adminKey }).catch((error) => error);
    if (load !== this.#loads) return;
    setText($(".error", this.#form), reply.message ?? "");
    $("#usage .result").replaceChildren(...(reply.rows ? usageTable(reply.rows, by.split(",")) : []));
  }
}
