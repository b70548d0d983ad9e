// The list of samplers, in the order in which they run. A sampler that is unticked keeps its place.

import { $, el } from "../render/dom.js";
import { announce } from "../render/notices.js";

// The setting that stands beside a sampler, where the two differ in name.
const MAIN_SETTING = { penalties: "repeat_penalty", dry: "dry_multiplier", typ_p: "typical_p", xtc: "xtc_probability", adaptive_p: "adaptive_target" };

export const turnedOn = (names) => names.map((name) => ({ name, isOn: true }));

export class SamplerOrder {
  #list = $("#order");
  #labels;
  #inputs;
  #onChange;

  /** `labels` names each sampler, and `inputs` has the field of each setting. */
  constructor(labels, inputs, onChange) {
    this.#labels = labels;
    this.#inputs = inputs;
    this.#onChange = onChange;
  }

  /** Every row, as {name, isOn}. */
  get value() {
    return [...this.#list.children].map((row) => ({ name: row.dataset.name, isOn: $("[type=checkbox]", row).checked }));
  }

  set value(order) {
    const rows = this.completed(order);
    if (JSON.stringify(rows) === JSON.stringify(this.value)) return;
    const isFirst = ({ name }, index) => rows.findIndex((row) => row.name === name) === index; // A sampler may run twice.
    this.#list.replaceChildren(...rows.map((row, index) => this.#row(row, isFirst(row, index))));
  }

  /** An order without the samplers that the daemon lacks, and with those that it leaves out at the end, unticked. */
  completed(order) {
    const known = order.filter(({ name }) => Object.hasOwn(this.#labels, name));
    const others = Object.keys(this.#labels).filter((name) => !known.some((row) => row.name === name));
    return [...known, ...others.map((name) => ({ name, isOn: false }))];
  }

  #row({ name, isOn }, hasSetting) {
    const label = this.#labels[name];
    const input = hasSetting && this.#inputs.get(MAIN_SETTING[name] ?? name);
    if (input) input.ariaLabel = input.name;
    const arrow = (direction, sign) => {
      const onclick = () => this.#move(row, direction === "up");
      return el("button", { type: "button", class: "quiet", "aria-label": `Move ${label} ${direction}`, onclick }, sign);
    };
    const check = el("label", { class: "check" }, el("input", { type: "checkbox", checked: isOn, onchange: this.#onChange }), label);
    const row = el("li", { "data-name": name }, check, input || el("span"), arrow("up", "↑"), arrow("down", "↓"));
    return row;
  }

  #move(row, isUp) {
    // The neighbour moves, since a node that is moved loses the focus.
    if (isUp && row.previousElementSibling) row.after(row.previousElementSibling);
    if (!isUp && row.nextElementSibling) row.before(row.nextElementSibling);
    const rows = [...this.#list.children];
    announce(`${this.#labels[row.dataset.name]} is number ${rows.indexOf(row) + 1} of ${rows.length}`);
    this.#onChange();
  }
}
