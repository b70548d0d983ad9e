// What the calculator and the planner share: a form whose result the daemon works out as it is filled in.

import { ask } from "./api.js";
import { $, copyButton, el } from "./dom.js";

const TYPING_MS = 250;

export function connectForm(section, path, draw) {
  const [form, result, complaint] = ["form", ".result", ".error"].map((selector) => $(selector, section));
  let timer, running;

  async function update() {
    clearTimeout(timer);
    running?.abort();
    running = new AbortController();
    try {
      const wrong = $(":invalid", form);
      if (wrong) throw new Error(`${wrong.labels[0].firstChild.textContent}: ${wrong.validationMessage}`);
      const given = [...form.elements].filter((each) => each.name && each.value.trim());
      const values = given.map((each) => [each.name, each.type === "number" ? Number(each.value) : each.value.trim()]);
      const reply = await ask(path, { body: Object.fromEntries(values), signal: running.signal });
      const json = JSON.stringify(reply.report, null, 2);
      const raw = el("details", { class: "card json" }, el("summary", {}, "As JSON"), copyable(json, "the JSON"));
      result.replaceChildren(...draw(reply), raw);
      complaint.textContent = "";
    } catch (error) {
      if (error.name === "AbortError") return;
      complaint.textContent = error.message;
    }
    result.ariaBusy = null;
    result.inert = Boolean(complaint.textContent); // its flags are for other values
  }

  form.noValidate = true;
  form.addEventListener("submit", (event) => (event.preventDefault(), update()));
  form.addEventListener("input", () => {
    running?.abort();
    result.ariaBusy = true;
    clearTimeout(timer);
    timer = setTimeout(update, TYPING_MS);
  });
  update();
}

export function copyable(text, what) {
  const words = text.split(/(--[\w-]+)/).map((each, index) => (index % 2 ? el("span", {}, each) : each)); // flags stay whole
  return el("div", { class: "copyable" }, el("code", {}, words), copyButton(() => text, what));
}

export const table = (heads, rows) =>
  el("table", {}, el("thead", {}, el("tr", {}, heads.map((each) => el("th", { scope: "col" }, each)))), el("tbody", {}, rows));
