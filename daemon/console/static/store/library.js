// One owner's conversations: their list, search, and deletion. Messages are read only when their conversation is opened.

import { Conversation, erased, replaceFields } from "./conversation.js";
import { randomId } from "./local.js";
import { searchText } from "./parts.js";

const ERASE_AFTER_MS = 10 * 60_000; // well after any tab's offer to undo has gone
const SNIPPET_CHARACTERS = [20, 80]; // before and after the start of a match

const folded = (text) => text.normalize("NFC").toLowerCase();

/** It sends "list" when a summary has changed, and "remote" with the ids of conversations that changed outside the chat view. */
export class Library extends EventTarget {
  #summaries = new Map(); // by id
  #opened = new Map(); // promises of conversations, by id
  #searchIndex = new Map(); // by conversation's id, then by message's id: {id, parts, text}. Filled by the first search
  #indexing = null;
  #closer = new AbortController();

  constructor(database, owner) {
    super();
    this.database = database;
    this.owner = owner;
  }

  static async open(database, owner) {
    const library = new Library(database, owner);
    for (const summary of await database.all("conversations", [owner])) library.#summaries.set(summary.id, summary);
    database.addEventListener("remote", ({ detail }) => library.mergeRecords(detail), { signal: library.#closer.signal });
    return library;
  }

  /** Stops following other tabs, once another owner's library is shown. */
  close() {
    this.#closer.abort();
  }

  /** The summaries to show, the latest first. A conversation with nothing in it has no title. */
  get list() {
    return [...this.#summaries.values()].filter((summary) => summary.title && !summary.deletedAt).sort((a, b) => b.updatedAt - a.updatedAt);
  }

  summary(id) {
    return this.#summaries.get(id);
  }

  /** A new conversation. It is stored once something is put in it. */
  create() {
    const id = randomId();
    const conversation = new Conversation(this, { key: [this.owner, id], id, title: "", updatedAt: Date.now(), leafId: null });
    this.#opened.set(id, Promise.resolve(conversation));
    return conversation;
  }

  /** The conversation with this id. Everybody who asks gets the same object, or null if the browser cannot read it. */
  conversation(id) {
    if (!this.#opened.has(id)) this.#opened.set(id, this.#read(id));
    return this.#opened.get(id);
  }

  /** The same, to look at once. It is not kept in memory for that. */
  peek(id) {
    return this.#opened.get(id) ?? this.#read(id);
  }

  async #read(id) {
    const key = [this.owner, id];
    const failedBefore = this.database.failedReads;
    const [messages, draft] = await Promise.all([this.database.all("messages", key), this.database.get("drafts", key)]);
    if (this.database.failedReads > failedBefore) {
      this.#opened.delete(id);
      return null;
    }
    return new Conversation(this, this.summary(id), messages, draft);
  }

  saveSummary(summary) {
    this.#summaries.set(summary.id, summary);
    this.database.put("conversations", summary);
    this.dispatchEvent(new Event("list"));
  }

  saveMessage(message) {
    this.database.put("messages", message);
    this.#index(message);
  }

  /** Erases a deleted conversation for good, and so frees its room. */
  async erase(summary) {
    if (!summary.deletedAt) return; // An import has brought it back.
    for (const map of [this.#summaries, this.#opened, this.#searchIndex]) map.delete(summary.id);
    await this.database.erase(summary.key);
  }

  /** Takes in {table, record} pairs that another tab, or an import, has stored. */
  async mergeRecords(entries) {
    const changedIds = new Set();
    for (const { table, record } of entries) {
      const [owner, id] = record.key;
      if (owner !== this.owner || table === "names") continue;
      const conversation = this.#opened.has(id) ? await this.#opened.get(id) : null;
      const known = { conversations: this.summary(id), drafts: conversation?.draft }[table];
      if (known?.changedAt > record.changedAt) continue;
      if (known) replaceFields(known, { ...record });
      else if (table === "conversations") this.#summaries.set(id, record);
      if (table === "messages") {
        conversation?.mergeFromElsewhere(record);
        this.#index(record);
      }
      changedIds.add(id);
    }
    if (!changedIds.size) return;
    this.dispatchEvent(new Event("list"));
    this.dispatchEvent(new CustomEvent("remote", { detail: changedIds }));
  }

  /** Reads every message once, so that searches need no storage. */
  prepareSearch() {
    this.#indexing ??= (async () => {
      for await (const batch of this.database.batches("messages", [this.owner])) {
        for (const message of batch) {
          const isIndexed = this.#searchIndex.get(message.key[1])?.has(message.id);
          if (!isIndexed) textOf(this.#index(message));
        }
      }
    })();
    return this.#indexing;
  }

  /** The conversations that hold every word of the query, as {summary, messageId, snippet}. A match in a title has no message. */
  async search(query) {
    await this.prepareSearch();
    const words = folded(query).split(/\s+/).filter(Boolean);
    return this.list.flatMap((summary) => {
      const title = folded(summary.title);
      const entries = [...(this.#searchIndex.get(summary.id)?.values() ?? [])];
      let first = null;
      for (const word of words.filter((word) => !title.includes(word))) {
        const entry = entries.find((entry) => textOf(entry).includes(word));
        if (!entry) return [];
        first ??= { entry, word };
      }
      return { summary, messageId: first?.entry.id, snippet: first && (() => snippetOf(first)) };
    });
  }

  #index(message) {
    const conversationId = message.key[1];
    if (!this.#searchIndex.has(conversationId)) this.#searchIndex.set(conversationId, new Map());
    const entry = { id: message.id, parts: message.deletedAt ? [] : message.parts };
    this.#searchIndex.get(conversationId).set(message.id, entry);
    return entry;
  }
}

const textOf = (entry) => (entry.text ??= folded(searchText(entry.parts)));

function snippetOf({ entry, word }) {
  const at = textOf(entry).indexOf(word);
  const start = Math.max(0, at - SNIPPET_CHARACTERS[0]);
  const snippet = searchText(entry.parts).normalize("NFC").slice(start, at + SNIPPET_CHARACTERS[1]);
  return (start ? "…" : "") + snippet.replace(/^\p{Surrogate}|\p{Surrogate}$/gu, "");
}

/** Erases the text of whatever was deleted a while ago, whoever owns it. It is for a page that closed while it offered to undo. */
export async function eraseDeleted(database) {
  const time = Date.now() - ERASE_AFTER_MS;
  for (const summary of await database.deletedBefore("conversations", time)) await database.erase(summary.key);
  for (const message of await database.deletedBefore("messages", time)) {
    database.put("messages", erased(message));
  }
}
