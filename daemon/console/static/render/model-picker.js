// Fills a <select> with models, each followed by its adapters.

import { el, replaceChanged } from "./dom.js";

const NOTES = { unloaded: "not loaded", sleeping: "asleep", loading: "loading", downloading: "downloading" };

function option({ id, parent, status }) {
  const note = status.failed ? "failed" : NOTES[status.value];
  const notes = [parent && `adapter of ${parent}`, note].filter(Boolean).join(", ");
  return el("option", { value: id }, notes ? `${id} (${notes})` : id);
}

/** `entries` are from /v1/models. A key may be allowed an adapter without its base model. */
export function fillModelPicker(select, entries, chosen) {
  const families = Map.groupBy(entries, (entry) => entry.parent ?? entry.id);
  const options = [...families.values()].flat().map(option);
  replaceChanged(select, options.length ? options : [el("option", { value: "" }, "No model")]);
  select.value = chosen?.id ?? "";
  select.disabled = !options.length;
}
