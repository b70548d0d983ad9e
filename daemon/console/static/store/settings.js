// The chat's settings and their presets, as data. A setting that is absent has the daemon's default, and is not sent.
//
// A value is the text of its field, or true for a ticked box. "order" lists every sampler as {name, isOn}.

import { StoredMap } from "./local.js";
import { migrateSettings } from "./migration.js";

const VERSION = 2;

export class Settings {
  /** `onChange` is called when another tab has changed a setting or a preset. */
  constructor(onChange) {
    this.values = new StoredMap("setting", VERSION, onChange);
    this.presets = new StoredMap("preset", VERSION, onChange); // each is a `snapshot`
    migrateSettings(this.values);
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
