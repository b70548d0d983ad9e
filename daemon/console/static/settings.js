// The chat's settings. A field that is left empty shows the daemon's default and is not sent.

import { $, el, stored } from "./dom.js";

// The setting that stands beside field sampler in the order.
const MAIN_SETTING = { penalties: "repeat_penalty", dry: "dry_multiplier", typ_p: "typical_p", xtc: "xtc_probability", adaptive_p: "adaptive_target" };
const LLAMA_ORDER = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"];
const TOP_LOGPROBS = 5;
const SUGGESTED_CFG_SCALE = 1.5;

/** Builds the settings panel, and returns the function that reads it. */
export function startSettings(about) {
  const form = $("#settings");
  const list = $("#order");
  const saved = stored("localStorage", "settings");
  const inputs = new Map(
    Object.entries(about.settings).map(([name, setting]) => {
      const range = { min: setting.low, max: setting.high, step: setting.whole ? 1 : "any" };
      return [name, el("input", { name, type: "number", placeholder: setting.default, title: setting.help, ...range })];
    }),
  );
  const order = () => [...list.children].filter((row) => $("[type=checkbox]", row).checked).map((row) => row.dataset.name);
  const isOwnOrder = () => String(order()) !== String(about.order);
  const named = () => [...form.elements].filter((field) => field.name);

  function move(row, isUp, button) {
    // The neighbour moves, since a node that is moved loses the focus.
    const other = isUp ? row.previousElementSibling : row.nextElementSibling;
    if (other) isUp ? row.after(other) : row.before(other);
    const position = [...list.children].indexOf(row) + 1;
    $("#announcer").textContent = `${about.samplers[row.dataset.name]} is number ${position} of ${list.children.length}`;
    button.focus();
    save();
  }

  /** Lists the samplers: those in `names` first and ticked, and then the others. */
  function setOrder(names) {
    const known = names.filter((name) => Object.hasOwn(about.samplers, name));
    const all = [...known, ...Object.keys(about.samplers).filter((name) => !known.includes(name))];
    const rows = all.map((name, index) => {
      const label = about.samplers[name];
      const input = all.indexOf(name) === index && inputs.get(MAIN_SETTING[name] ?? name); // a sampler may run twice
      if (input) input.ariaLabel = input.name;
      const arrow = (direction, sign) => {
        const onclick = (event) => move(row, direction === "up", event.currentTarget);
        return el("button", { type: "button", class: "quiet", "aria-label": `Move ${label} ${direction}`, onclick }, sign);
      };
      const check = el("label", { class: "check" }, el("input", { type: "checkbox", checked: index < known.length }), label);
      const row = el("li", { "data-name": name }, check, input || el("span"), arrow("up", "↑"), arrow("down", "↓"));
      return row;
    });
    list.replaceChildren(...rows);
  }

  function save() {
    const values = named().map((field) => [field.name, field.type === "checkbox" ? field.checked : field.value]);
    saved.set({ values: Object.fromEntries(values), order: isOwnOrder() ? order() : null });
  }

  function load(savedSettings) {
    setOrder(savedSettings?.order ?? about.order);
    for (const field of named()) field[field.type === "checkbox" ? "checked" : "value"] = savedSettings?.values?.[field.name] ?? "";
  }

  function setOpen(isOpen) {
    $("#chat").classList.toggle("setting", isOpen);
    $("#open-settings").ariaExpanded = isOpen;
    $(isOpen ? "#close-settings" : "#open-settings").focus();
  }

  setOrder(about.order);
  $("#main-settings").prepend(el("label", {}, "Guidance", inputs.get("cfg_scale")));
  for (const [name, input] of inputs) if (!input.isConnected) $("#more-settings").append(el("label", {}, name, input));
  load(saved.get());

  form.elements.negative_prompt.addEventListener("input", ({ target }) => {
    const scale = inputs.get("cfg_scale"); // at 1 the negative prompt would do nothing
    if (about.settings.cfg_scale.default !== 1) return;
    if (target.value && !scale.value) scale.value = SUGGESTED_CFG_SCALE;
    else if (!target.value && Number(scale.value) === SUGGESTED_CFG_SCALE) scale.value = "";
  });
  form.addEventListener("input", save);
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("keydown", (event) => event.key === "Escape" && setOpen(false));
  $("#reset").addEventListener("click", () => (load(), save()));
  $("#llama-order").addEventListener("click", () => (setOrder(LLAMA_ORDER), save()));
  $("#open-settings").addEventListener("click", () => setOpen(true));
  $("#close-settings").addEventListener("click", () => setOpen(false));

  /** The system message and the request's fields, or null after pointing at a value that is out of range. */
  return function read() {
    const invalid = $(":invalid", form);
    if (invalid) {
      invalid.closest("details")?.setAttribute("open", "");
      setOpen(true);
      invalid.reportValidity();
      return null;
    }
    const given = named().filter((field) => field.type !== "checkbox" && field.value !== "");
    // A seed stays a string, since a JavaScript number has only 53 bits.
    const fields = Object.fromEntries(given.map((field) => [field.name, field.type === "number" ? Number(field.value) : field.value]));
    if (isOwnOrder()) fields.samplers = order();
    if (form.elements.probabilities.checked) Object.assign(fields, { logprobs: true, top_logprobs: TOP_LOGPROBS });
    return fields;
  };
}
