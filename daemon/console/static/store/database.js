// Records in IndexedDB, written a moment after they change.
//
// A record that has been put stays in memory until its transaction commits, and reads see it. So when storage is full or blocked
// the page goes on working, and an export holds every message. A closing page cannot wait for IndexedDB, so it leaves its unwritten
// records in a journal in localStorage, which the next page takes over.
//
// Every record has a `key`, which is an array of strings, and the time of its last change, `changedAt`.

import { NAMESPACE, randomId, StoredMap } from "./local.js";

const VERSION = 1;
const TABLES = ["conversations", "messages", "drafts", "names"];
const WRITE_DELAY_MS = 200;
const RETRY_MS = 5000;
const OPEN_MS = 5000;
const BATCH_RECORDS = 300; // so that no read or write holds the page up

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const committed = (transaction) =>
  new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });

const nameOf = (table, key) => JSON.stringify([table, key]);
const startsWith = (key, prefix) => prefix.every((part, index) => key[index] === part);

async function connect() {
  const request = indexedDB.open(`${NAMESPACE}conversations`, VERSION);
  request.onupgradeneeded = () => {
    for (const table of TABLES) request.result.createObjectStore(table, { keyPath: "key" }).createIndex("deletedAt", "deletedAt");
  };
  const timeout = new Promise((_, reject) => setTimeout(reject, OPEN_MS, new Error("IndexedDB did not open")));
  const connection = await Promise.race([result(request), timeout]);
  connection.onversionchange = () => connection.close(); // for a later release in another tab
  return connection;
}

/** It sends "problem" when `problem` changes, and "remote" with the {table, record} pairs that another tab has written. */
export class Database extends EventTarget {
  /** Why records are not being saved: "full", "blocked" or "newer". Null when they are. */
  problem = null;
  /** A read that fails gives nothing. This count tells that from a record that is not there. */
  failedReads = 0;

  #connection = null;
  #unwritten = new Map(); // of {table, record}
  #timer = null;
  #writing = Promise.resolve();
  #pageId = randomId();
  #journals = new StoredMap("journal", VERSION);
  #takenJournals = []; // names of journals to remove, once their records are written
  #channel = new BroadcastChannel(`${NAMESPACE}records`);

  static async open() {
    const database = new Database();
    await database.#start();
    return database;
  }

  async #start() {
    try {
      this.#connection = await connect();
    } catch (error) {
      this.problem = error?.name === "VersionError" ? "newer" : "blocked";
    }
    await this.#takeOverJournals();
    this.#channel.onmessage = ({ data }) => this.dispatchEvent(new CustomEvent("remote", { detail: data }));
    addEventListener("pagehide", () => this.#writeJournal());
    // A phone may end a hidden page without another event.
    document.addEventListener("visibilitychange", () => document.hidden && this.#writeJournal());
    addEventListener("beforeunload", (event) => this.problem && !this.#writeJournal() && event.preventDefault());
  }

  /** Saves a record soon. It is not copied until then, so a record that changes often is written seldom. */
  put(table, record) {
    record.changedAt = Date.now();
    this.#unwritten.set(nameOf(table, record.key), { table, record });
    this.#timer ??= setTimeout(() => this.flush(), this.problem ? RETRY_MS : WRITE_DELAY_MS);
  }

  async get(table, key) {
    const written = await this.#read(table, (store) => store.get(key));
    return this.#unwritten.get(nameOf(table, key))?.record ?? written;
  }

  /** The record with this one's key, which is this one if there is none yet. Tabs that ask at once all get the same. */
  async getOrAdd(table, record) {
    const known = await this.get(table, record.key);
    if (known) return known;
    try {
      const transaction = this.#connection.transaction(table, "readwrite");
      transaction.objectStore(table).add(record);
      await committed(transaction);
    } catch (error) {
      if (error?.name !== "ConstraintError") this.put(table, record);
    }
    return this.get(table, record.key);
  }

  /** The records whose keys begin with `prefix`. */
  async all(table, prefix) {
    const records = [];
    for await (const batch of this.batches(table, prefix)) records.push(...batch);
    return records;
  }

  /** The same records, some at a time. */
  async *batches(table, prefix) {
    const unwritten = new Map([...this.#unwritten].filter(([, entry]) => entry.table === table && startsWith(entry.record.key, prefix)));
    const end = [...prefix, []]; // An array sorts after any string.
    for (let after = prefix; after; ) {
      const batch = (await this.#read(table, (store) => store.getAll(IDBKeyRange.bound(after, end, true), BATCH_RECORDS))) ?? [];
      after = batch.length === BATCH_RECORDS && batch.at(-1).key;
      yield batch.filter((record) => !unwritten.has(nameOf(table, record.key)));
    }
    const records = [...unwritten.values()].map((entry) => entry.record);
    while (records.length) yield records.splice(0, BATCH_RECORDS);
  }

  /** The written records, of any owner, whose `deletedAt` is before this time. */
  async deletedBefore(table, time) {
    return (await this.#read(table, (store) => store.index("deletedAt").getAll(IDBKeyRange.upperBound(time)))) ?? [];
  }

  /** Removes, from every table, the records whose keys begin with `prefix`. */
  async erase(prefix) {
    await this.#writing;
    for (const [name, { record }] of this.#unwritten) if (startsWith(record.key, prefix)) this.#unwritten.delete(name);
    try {
      const transaction = this.#connection.transaction(TABLES, "readwrite");
      for (const table of TABLES) transaction.objectStore(table).delete(IDBKeyRange.bound(prefix, [...prefix, []]));
      await committed(transaction);
    } catch {
      this.#setProblem(this.problem ?? "blocked");
    }
    await this.flush();
  }

  /** Writes all that is unwritten. Resolves to whether it could. */
  flush() {
    clearTimeout(this.#timer);
    this.#timer = null;
    this.#writing = this.#writing.then(() => this.#writeAll());
    return this.#writing;
  }

  async #writeAll() {
    if (!this.#connection) return false;
    try {
      const waiting = [...this.#unwritten];
      while (waiting.length) await this.#write(waiting.splice(0, BATCH_RECORDS));
    } catch (error) {
      this.#setProblem(error?.name === "QuotaExceededError" ? "full" : "blocked");
      this.#timer ??= setTimeout(() => this.flush(), RETRY_MS);
      return false;
    }
    for (const name of this.#takenJournals.splice(0)) this.#journals.save(name, undefined);
    if (this.#journals.has(this.#pageId)) this.#writeJournal();
    this.#setProblem(null);
    return true;
  }

  async #write(batch) {
    const transaction = this.#connection.transaction(TABLES, "readwrite");
    for (const [, { table, record }] of batch) transaction.objectStore(table).put(record);
    await committed(transaction);
    for (const [name, entry] of batch) {
      const wasPutAgain = this.#unwritten.get(name) !== entry;
      if (!wasPutAgain) this.#unwritten.delete(name);
    }
    this.#channel.postMessage(batch.map(([, entry]) => entry));
  }

  async #read(table, makeRequest) {
    if (!this.#connection) return undefined;
    try {
      return await result(makeRequest(this.#connection.transaction(table).objectStore(table)));
    } catch {
      this.failedReads++;
      this.#setProblem("blocked");
      return undefined;
    }
  }

  /** Returns whether the unwritten records are safe. */
  #writeJournal() {
    const entries = [...this.#unwritten.values()];
    const isStored = this.#journals.save(this.#pageId, entries.length ? entries : undefined);
    if (isStored) for (const name of this.#takenJournals.splice(0)) this.#journals.save(name, undefined);
    return isStored || entries.every(({ table }) => table === "names");
  }

  async #takeOverJournals() {
    for (const [name, entries] of [...this.#journals]) {
      for (const entry of entries) {
        const known = await this.get(entry.table, entry.record.key);
        const isNewer = entry.table !== "names" && known?.changedAt <= entry.record.changedAt; // A name never changes.
        if (!known || isNewer) this.#unwritten.set(nameOf(entry.table, entry.record.key), entry);
      }
      this.#takenJournals.push(name);
    }
    await this.flush();
  }

  #setProblem(problem) {
    if (problem === this.problem) return;
    this.problem = problem;
    this.dispatchEvent(new Event("problem"));
  }
}
