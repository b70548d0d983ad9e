// The daemon's models and adapters, as /v1/models last listed them.

import { fetchJson, withModel } from "./client.js";

/** It sends "change" when the list has changed. */
export class ModelList extends EventTarget {
  entries = [];
  #session;
  #refreshes = 0;

  constructor(session) {
    super();
    this.#session = session;
  }

  /** Those that can chat. A model that is still downloading has no `meta`, so nobody knows yet. */
  get chatEntries() {
    return this.entries.filter((entry) => entry.meta?.task === "generation");
  }

  /** The entry with this name among `entries`, or else the daemon's default, or one that is loaded, or any. */
  choose(entries, ...names) {
    const named = [...names, this.#session.user?.default_model].map((name) => entries.find((entry) => entry.aliases.includes(name)));
    return named.find(Boolean) ?? entries.find((entry) => entry.status.value === "loaded") ?? entries[0];
  }

  async refresh(signal) {
    const refresh = ++this.#refreshes;
    const entries = this.#session.user.needs_key ? [] : (await fetchJson("v1/models", { key: this.#session.key, signal })).data;
    if (refresh !== this.#refreshes && this.entries.length) return; // A later reply is on its way.
    if (JSON.stringify(entries) === JSON.stringify(this.entries)) return;
    this.entries = entries;
    this.dispatchEvent(new Event("change"));
  }

  /** A model's samplers and their defaults. It does not load the model. */
  about(entry, signal) {
    return fetchJson(withModel("console/about", entry.id), { key: this.#session.key, signal });
  }
}
