// The panel of settings and presets. A field that is left empty shows the daemon's default and is not sent.

import { $, el } from "../render/dom.js";
import { notify } from "../render/notices.js";
import { NO_KEY_OWNER } from "../store/owners.js";
import { Settings } from "../store/settings.js";
import { SamplerOrder, turnedOn } from "./sampler-order.js";

const LLAMA_ORDER = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"];
const NOT_STORED = "This browser's storage is full or blocked, so the change lasts only until this tab closes.";
const SUGGESTED_CFG_SCALE = "1.5";

const namesOf = (order) => order.filter((row) => row.isOn).map((row) => row.name);

export class SettingsPanel {
  #wasStored = true; // the last change, so that a failure is told once
  #form = $("#settings");
  #settings = new Settings(NO_KEY_OWNER, () => this.#draw());
  #about = null; // the reply of console/about for the chosen model
  #inputs = new Map(); // of the daemon's numeric settings, by name
  #order = null;
  #reveal;

  /** `reveal` brings the panel into view. */
  constructor(reveal) {
    this.#reveal = reveal;
    this.#form.addEventListener("submit", (event) => event.preventDefault());
    this.#form.addEventListener("input", ({ target }) => target.name && this.#saveField(target));
    $("#reset").addEventListener("click", () => this.#replaceAll({}, "The settings were reset."));
    $("#llama-order").addEventListener("click", () => {
      this.#replaceAll({ ...this.#settings.snapshot, order: turnedOn(LLAMA_ORDER) }, "The samplers are in llama-server's order.");
    });
    this.#connectPresets();
    this.#draw();
  }

  /** Shows this owner's settings and presets. */
  setOwner(owner) {
    this.#settings = new Settings(owner, () => this.#draw());
    this.#draw();
  }

  get showsProbabilities() {
    return this.#form.elements.probabilities.checked;
  }

  /** Shows a model's defaults. The first call builds the samplers' fields. */
  setAbout(about) {
    this.#about = about;
    for (const [name, setting] of Object.entries(about.settings)) {
      const range = { min: setting.low, max: setting.high, step: setting.whole ? 1 : "any" };
      if (!this.#inputs.has(name)) this.#inputs.set(name, el("input", { name, type: "number", title: setting.help, ...range }));
      this.#inputs.get(name).placeholder = setting.default;
    }
    if (!this.#order) {
      this.#order = new SamplerOrder(about.samplers, this.#inputs, () => this.#saveOrder());
      this.#order.value = [];
      $("#main-settings").prepend(el("label", {}, "Guidance", this.#inputs.get("cfg_scale")));
    }
    for (const [name, input] of this.#inputs) if (!input.isConnected) $("#more-settings").append(el("label", {}, name, input));
    this.#draw();
  }

  /** Whether every value is in range. If one is not, it is pointed at. */
  check() {
    const invalid = $(":invalid", this.#form);
    if (!invalid) return true;
    invalid.closest("details")?.setAttribute("open", "");
    this.#reveal();
    invalid.reportValidity();
    return false;
  }

  /** The system message, and the fields of a request. */
  read() {
    const given = this.#fields.filter((field) => field.type !== "checkbox" && field.value !== "");
    // A seed stays a string, since a JavaScript number has only 53 bits.
    const { system, ...fields } = Object.fromEntries(given.map((field) => [field.name, field.type === "number" ? Number(field.value) : field.value]));
    const samplers = namesOf(this.#order.value);
    if (String(samplers) !== String(this.#about.order)) fields.samplers = samplers;
    return { system, fields, showsProbabilities: this.showsProbabilities };
  }

  get #fields() {
    return [...this.#form.elements].filter((field) => field.name);
  }

  #draw() {
    const { values } = this.#settings;
    if (this.#order) this.#order.value = values.get("order") ?? turnedOn(this.#about.order);
    for (const field of this.#fields) {
      const value = values.get(field.name) ?? "";
      if (field.type === "checkbox") field.checked = Boolean(value);
      else if (field.value !== value) field.value = value;
    }
    this.#drawPresets();
  }

  #saveField(field) {
    const isStored = this.#settings.values.save(field.name, (field.type === "checkbox" ? field.checked : field.value) || undefined);
    if (!isStored && this.#wasStored) notify(NOT_STORED, { isError: true });
    this.#wasStored = isStored;
    if (field.name === "negative_prompt") this.#suggestGuidance(field.value);
    this.#drawPresets();
  }

  /** At a scale of 1, a negative prompt would do nothing. */
  #suggestGuidance(negativePrompt) {
    if (this.#about?.settings.cfg_scale.default !== 1) return;
    const scale = this.#inputs.get("cfg_scale");
    if (negativePrompt && !scale.value) scale.value = SUGGESTED_CFG_SCALE;
    else if (!negativePrompt && scale.value === SUGGESTED_CFG_SCALE) scale.value = "";
    this.#saveField(scale);
  }

  #saveOrder() {
    const order = this.#order.value;
    const isDefault = JSON.stringify(order) === JSON.stringify(this.#order.completed(turnedOn(this.#about.order)));
    this.#settings.values.save("order", isDefault ? undefined : order);
    this.#drawPresets();
  }

  /** Replaces every setting, and offers to undo that. */
  #replaceAll(snapshot, notice) {
    const before = this.#settings.snapshot;
    const restore = (values) => {
      this.#settings.restore(values);
      this.#draw();
    };
    restore(snapshot);
    const after = JSON.stringify(this.#settings.snapshot);
    const undo = () => (JSON.stringify(this.#settings.snapshot) === after ? restore(before) : this.#replaceAll(before, "That undid a later change too."));
    notify(notice, { undo });
  }

  #drawPresets() {
    const { presets, presetName } = this.#settings;
    const picker = $("#preset");
    const names = [...presets.keys()].sort((a, b) => a.localeCompare(b));
    // Two presets may be equal, and then the one that was chosen stays chosen.
    const isStillChosen = presetName && JSON.stringify(presets.get(picker.value)) === JSON.stringify(presets.get(presetName));
    const chosen = isStillChosen ? picker.value : (presetName ?? "");
    picker.replaceChildren(el("option", { value: "", disabled: true }, names.length ? "Choose one" : "None saved"), ...names.map((name) => el("option", { value: name }, name)));
    picker.value = chosen;
    $("#delete-preset").disabled = !chosen;
  }

  #connectPresets() {
    const [picker, nameField] = [$("#preset"), $("#preset-name")];
    const change = (name, values, notice) => {
      const { presets } = this.#settings;
      const before = presets.get(name);
      const undo = () => {
        presets.save(name, before);
        this.#drawPresets();
      };
      const isStored = presets.save(name, values);
      this.#drawPresets();
      if (isStored) notify(notice, { undo: before && undo });
      else notify(NOT_STORED, { isError: true });
    };
    const save = () => {
      const name = nameField.value.trim();
      if (!name) return nameField.focus();
      change(name, this.#settings.snapshot, `${this.#settings.presets.has(name) ? "Replaced" : "Saved"} the preset “${name}”.`);
      nameField.value = "";
      picker.value = name;
    };
    picker.addEventListener("change", () => this.#replaceAll(this.#settings.presets.get(picker.value), `The settings are those of “${picker.value}”.`));
    $("#save-preset").addEventListener("click", save);
    nameField.addEventListener("keydown", (event) => event.key === "Enter" && !event.isComposing && save());
    $("#delete-preset").addEventListener("click", () => {
      change(picker.value, undefined, `Deleted the preset “${picker.value}”.`);
      picker.focus();
    });
  }
}
