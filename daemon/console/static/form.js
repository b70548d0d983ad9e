// What the calculator and the planner share: a form whose result the daemon works out as it is filled in.

import { fetchJson } from "./api.js";
import { $, copyButton, el } from "./dom.js";

const DEBOUNCE_MS = 250;

/** Posts a section's form to `path` whenever it changes, and shows the nodes that `draw` makes of the reply. */
export function connectForm(section, path, draw) {
  const [form, result, errorText] = ["form", ".result", ".error"].map((selector) => $(selector, section));
  let timer, running;

  async function update() {
    clearTimeout(timer);
    running?.abort();
    running = new AbortController();
    try {
      const invalid = $(":invalid", form);
      if (invalid) throw new Error(`${invalid.labels[0].firstChild.textContent}: ${invalid.validationMessage}`);
      const given = [...form.elements].filter((field) => field.name && field.value.trim());
      const values = given.map((field) => [field.name, field.type === "number" ? Number(field.value) : field.value.trim()]);
      const reply = await fetchJson(path, { body: Object.fromEntries(values), signal: running.signal });
      const json = JSON.stringify(reply.report, null, 2);
      const raw = el("details", { class: "card json" }, el("summary", {}, "As JSON"), copyable(json, "the JSON"));
      result.replaceChildren(...draw(reply), raw);
      errorText.textContent = "";
    } catch (error) {
      if (error.name === "AbortError") return;
      errorText.textContent = error.message;
    }
    result.ariaBusy = null;
    result.inert = Boolean(errorText.textContent); // its flags are for other values
  }

  form.noValidate = true;
  form.addEventListener("submit", (event) => (event.preventDefault(), update()));
  form.addEventListener("input", () => {
    running?.abort();
    result.ariaBusy = true;
    clearTimeout(timer);
    timer = setTimeout(update, DEBOUNCE_MS);
  });
  update();
}

/** Text as code, with a button that copies it. */
export function copyable(text, what) {
  const words = text.split(/(--[\w-]+)/).map((part, index) => (index % 2 ? el("span", {}, part) : part)); // flags stay whole
  return el("div", { class: "copyable" }, el("code", {}, words), copyButton(() => text, what));
}

export const table = (headings, rows) =>
  el("table", {}, el("thead", {}, el("tr", {}, headings.map((heading) => el("th", { scope: "col" }, heading)))), el("tbody", {}, rows));
