// The chat's settings and their presets, as data. A setting that is absent has the daemon's default, and is not sent.
//
// A value is the text of its field, or true for a ticked box. "order" lists every sampler as {name, isOn}.

import { StoredMap } from "./local.js";
import { migrateSettings } from "./migration.js";
import { NO_KEY_OWNER } from "./owners.js";

const VERSION = 2;

export class Settings {
  /** Each owner has their own. `onChange` is called when another tab has changed a setting or a preset. */
  constructor(owner, onChange) {
    this.values = new StoredMap(`setting${owner}`, VERSION, onChange);
    this.presets = new StoredMap(`preset${owner}`, VERSION, onChange); // each is a `snapshot`
    if (owner === NO_KEY_OWNER) migrateSettings(this.values);
    else if (!this.values.size && !this.presets.size) this.#takeOver(new Settings(NO_KEY_OWNER));
  }

  /** What was set before any key was entered, as by an earlier release, goes to the first key that has none of its own. */
  #takeOver(other) {
    for (const kind of ["values", "presets"]) {
      for (const [name, value] of [...other[kind]]) if (this[kind].save(name, value)) other[kind].save(name, undefined);
    }
  }

  get snapshot() {
    return Object.fromEntries(this.values);
  }

  /** The name of the preset that has exactly the present values, if any. */
  get presetName() {
    const canonical = (values) => JSON.stringify(Object.entries(values).sort(([a], [b]) => a.localeCompare(b)));
    const present = canonical(this.snapshot);
    return [...this.presets].find(([, values]) => canonical(values) === present)?.[0];
  }

  /** Replaces every value. */
  restore(snapshot) {
    for (const name of new Set([...this.values.keys(), ...Object.keys(snapshot)])) this.values.save(name, snapshot[name]);
  }
}
