// Small values in localStorage and sessionStorage. Each has an entry of its own, so that two tabs never overwrite each other's.
// Nothing here throws, though storage may be full, switched off, or written by another release.

/** Starts every name, so that daemons under different prefixes of one proxy keep apart. */
export const NAMESPACE = `treadle:${location.pathname}:`;

/** One value. `storage` is "localStorage" or "sessionStorage". A value of another version reads as undefined. */
export function stored(storage, name, version = 1) {
  const key = NAMESPACE + name;
  return {
    get() {
      try {
        const found = JSON.parse(window[storage].getItem(key));
        return found.version === version ? found.value : undefined;
      } catch {
        return undefined;
      }
    },
    /** Returns whether it was stored. Setting undefined removes it. */
    set(value) {
      try {
        if (value === undefined) window[storage].removeItem(key);
        else window[storage].setItem(key, JSON.stringify({ version, value }));
        return true;
      } catch {
        return false;
      }
    },
  };
}

/** Named values in localStorage, as a Map that follows other tabs. It goes on working in memory if storage fails. */
export class StoredMap extends Map {
  #prefix;
  #version;

  /** `onChange` is called when another tab has changed an entry. */
  constructor(prefix, version, onChange = () => {}) {
    super();
    this.#prefix = `${prefix}:`;
    this.#version = version;
    try {
      for (const key of Object.keys(localStorage)) this.#read(key);
    } catch {
      // Storage is switched off.
    }
    addEventListener("storage", ({ key }) => key && this.#read(key) && onChange());
  }

  /** Sets an entry, or with undefined removes it. Returns whether it was stored. */
  save(name, value) {
    this.#remember(name, value);
    return this.#entry(name).set(value);
  }

  #read(key) {
    if (!key.startsWith(NAMESPACE + this.#prefix)) return false;
    const name = key.slice(NAMESPACE.length + this.#prefix.length);
    this.#remember(name, this.#entry(name).get());
    return true;
  }

  #entry(name) {
    return stored("localStorage", this.#prefix + name, this.#version);
  }

  #remember(name, value) {
    if (value === undefined) this.delete(name);
    else this.set(name, value);
  }
}

/** 96 random bits in hexadecimal. `crypto.randomUUID` needs HTTPS. */
export const randomId = () => [...crypto.getRandomValues(new Uint8Array(12))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
