// What the calculator and the planner share: a form whose result the daemon works out as it is filled in.

import { fetchJson, withModel } from "../api/client.js";
import { $, copyButton, el, setText } from "../render/dom.js";
import { fillModelPicker } from "../render/model-picker.js";
import { count, parseTokens } from "../render/numbers.js";
import { StoredMap } from "../store/local.js";

const DEBOUNCE_MS = 250;

const labelOf = (field) => field.labels[0].firstChild.textContent;

/** A field's value for the request. A field with `data-tokens` takes 16k as well as 16384. */
function valueOf(field) {
  if (!field.validity.valid) throw new Error(`${labelOf(field)}: ${field.validationMessage}`);
  if (field.type === "number") return Number(field.value);
  if (!("tokens" in field.dataset)) return field.value.trim();
  const tokens = parseTokens(field.value);
  if (Number.isNaN(tokens)) throw new Error(`${labelOf(field)}: write a number of tokens, such as 16384 or 16k.`);
  return tokens;
}

/** Posts a section's form whenever it changes, and shows the result. The browser remembers what was entered. */
export class ReportForm {
  #app;
  #options;
  #saved;
  #timer = null;
  #aborter = null;

  /** `draw` makes nodes of the reply from `path`. `prepare` may fill in fields, given the chosen model's entry. */
  constructor(app, section, options) {
    this.#app = app;
    this.#options = options;
    this.#saved = new StoredMap(`form-${section.id}`, 1);
    this.section = section;
    this.form = $("form", section);
    this.result = $(".result", section);
    for (const field of this.#fields.filter((field) => this.#saved.has(field.name))) {
      field.value = this.#saved.get(field.name);
      if (field.value) field.closest("details")?.setAttribute("open", "");
    }
    this.form.noValidate = true;
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#update();
    });
    this.form.addEventListener("input", ({ target }) => {
      this.#saved.save(target.name || "model", target.value);
      this.#aborter?.abort();
      this.result.ariaBusy = true;
      clearTimeout(this.#timer);
      this.#timer = setTimeout(() => this.#update(), DEBOUNCE_MS);
    });
    app.models.addEventListener("change", () => !section.hidden && !this.result.firstChild && this.show());
  }

  show() {
    const { models, keyDialog } = this.#app;
    if (this.#options.needsAdmin && !keyDialog.guard(this.section)) return;
    const entries = models.entries.filter((entry) => entry.meta && !entry.parent);
    const entry = models.choose(entries, this.#saved.get("model"), models.choose(models.chatEntries)?.id);
    fillModelPicker(this.#picker, entries, entry);
    this.#picker.closest("label").hidden = entries.length < 2;
    if (!entry) return;
    this.#options.prepare?.(entry);
    this.#update();
  }

  get #picker() {
    return $(".model-picker", this.form);
  }

  get #fields() {
    return [...this.form.elements].filter((field) => field.name);
  }

  async #update() {
    const { path, draw, needsAdmin } = this.#options;
    const { session } = this.#app;
    const errorText = $(".error", this.form);
    clearTimeout(this.#timer);
    this.#aborter?.abort();
    this.#aborter = new AbortController();
    try {
      const given = this.#fields.filter((field) => field.value.trim() || !field.validity.valid);
      const body = Object.fromEntries(given.map((field) => [field.name, valueOf(field)]));
      for (const hint of this.form.querySelectorAll("[data-reads]")) setText(hint, `${count(body[hint.dataset.reads])} tokens`);
      const options = { body, key: needsAdmin ? session.adminKey : session.key, signal: this.#aborter.signal };
      const reply = await fetchJson(withModel(path, this.#picker.value), options);
      const json = JSON.stringify(reply.report, null, 2);
      this.result.replaceChildren(...draw(reply), el("details", { class: "card json" }, el("summary", {}, "As JSON"), copyable(json, "the JSON")));
      setText(errorText, "");
    } catch (error) {
      if (error.name === "AbortError") return;
      setText(errorText, this.#withLabels(error.message));
    }
    this.result.ariaBusy = null;
    this.result.inert = Boolean(errorText.textContent); // Its flags are for other values.
  }

  /** The daemon's message, with the form's labels in place of the names of fields and flags. */
  #withLabels(message) {
    return message.replace(/^\w+|--[\w-]+/g, (word) => {
      const field = this.#fields.find(({ name }) => name === word.replace(/^--/, "").replaceAll("-", "_"));
      return field ? `“${labelOf(field)}”` : word;
    });
  }
}

/** Text as code, with a button that copies it. */
export function copyable(text, what) {
  const words = text.split(/(--[\w-]+)/).map((part, index) => (index % 2 ? el("span", {}, part) : part)); // flags stay whole
  return el("div", { class: "copyable" }, el("code", {}, words), copyButton(() => text, what));
}

export const table = (headings, rows) =>
  el("table", {}, el("thead", {}, el("tr", {}, headings.map((heading) => el("th", { scope: "col" }, heading)))), el("tbody", {}, rows));
