// One conversation: a tree of messages, of which one path is shown. Messages with the same parent are versions of each other.
//
// Its records, each under a key that begins [owner, conversation's id]:
//   summary  {id, title, isNamed, model, updatedAt, editedAt, leafId, deletedAt}
//   draft    {text, parts, edit: {messageId, text}}
//   message  {id, parentId, role, parts, createdAt, deletedAt}. An answer also has reasoning, model, ending, timings, logprobs,
//            and context: {limitTokens, leftOut}, which says how many of the oldest messages the model was not sent.
// A deleted message stays in the tree, to join its parent to its children.

import { randomId } from "./local.js";
import { plainText } from "./parts.js";

const TITLE_CHARACTERS = 60;
export const OTHER_TAB_SILENCE_MS = 3000; // A tab that is answering saves its message more often than this.

/** The title for a conversation that opens with these parts: the start of their text, or else a file's name. */
export function titleFrom(parts) {
  const text = plainText(parts).trim() || (parts.find((part) => part.name)?.name ?? "");
  const characters = [...text.slice(0, 10 * TITLE_CHARACTERS).replace(/\s+/g, " ")];
  return characters.length > TITLE_CHARACTERS ? `${characters.slice(0, TITLE_CHARACTERS).join("").trimEnd()}…` : characters.join("");
}

export class Conversation {
  #library;
  #answeredElsewhereAt = 0;
  #messages = new Map(); // by id
  #children = new Map(); // by the parent's id, which is null at the root; the oldest is first

  constructor(library, summary, messages = [], draft = null) {
    this.#library = library;
    this.summary = summary;
    this.draft = draft ?? { key: summary.key, text: "", parts: [] };
    for (const message of messages) this.#merge(message);
  }

  get id() {
    return this.summary.id;
  }

  /** Whether another tab is streaming an answer into it, which would write over any change made here. */
  get isAnsweredElsewhere() {
    return Date.now() - this.#answeredElsewhereAt < OTHER_TAB_SILENCE_MS;
  }

  message(id) {
    return this.#messages.get(id);
  }

  /** The messages to show, the oldest first. */
  get path() {
    const path = [];
    for (let message = this.#leaf; message; message = this.message(message.parentId)) {
      if (!message.deletedAt) path.push(message);
    }
    return path.reverse();
  }

  /** Every message that is not deleted, each after its parent, with `parentId` naming such a message. */
  get tree() {
    const tree = this.#liveChildren(null).map((message) => ({ ...message, parentId: null }));
    for (const parent of tree) for (const child of this.#liveChildren(parent.id)) tree.push({ ...child, parentId: parent.id });
    return tree;
  }

  /** The message and its other versions, the oldest first. */
  versionsOf(message) {
    return this.#liveChildren(this.#liveAncestor(message.parentId)?.id ?? null);
  }

  /** Adds a message under a parent, and shows it. */
  add(parentId, fields) {
    const id = randomId();
    const message = { key: [...this.summary.key, id], id, parentId, createdAt: Date.now(), ...fields };
    this.#merge(message);
    this.saveMessage(message);
    this.update({ leafId: id, updatedAt: Date.now() });
    return message;
  }

  /** Shows the path through this message. */
  select(message) {
    if (!this.path.includes(message)) this.update({ leafId: message.id });
  }

  /** Saves a message, with any changes to its fields. */
  change(message, fields = {}) {
    this.saveMessage(Object.assign(message, fields));
    this.update();
  }

  /** Erases a message's text for good. */
  erase(message) {
    this.change(replaceFields(message, erased(message)));
  }

  saveMessage(message) {
    this.#library.saveMessage(message);
  }

  saveDraft(fields) {
    this.#library.database.put("drafts", Object.assign(this.draft, fields));
    if (!this.path.length) this.update({ updatedAt: Date.now() });
  }

  /** Changes the summary. Until the user names it, a conversation is named after its first message, or else its draft. */
  update(fields = {}) {
    const summary = Object.assign(this.summary, fields);
    if (!summary.isNamed) {
      const [first] = this.path;
      const parts = first?.parts ?? [{ type: "text", text: this.draft.text }, ...this.draft.parts];
      summary.title = titleFrom(parts) || (first ? "Untitled" : "");
    }
    this.#library.saveSummary(summary);
  }

  /** Takes in a message that another tab, or an import, has just stored. */
  mergeFromElsewhere(record) {
    if (record.role === "assistant") this.#answeredElsewhereAt = record.ending === "unfinished" ? Date.now() : 0;
    this.#merge(record);
  }

  /** Takes a stored message into the tree, or updates the one that is there. */
  #merge(record) {
    const known = this.message(record.id);
    if (known) return void (record.changedAt > known.changedAt && replaceFields(known, record));
    this.#messages.set(record.id, record);
    const siblings = [...(this.#children.get(record.parentId) ?? []), record];
    this.#children.set(record.parentId, siblings.sort((a, b) => a.createdAt - b.createdAt));
  }

  /** The end of the path: the chosen message, followed down its newest replies, which another tab may have added. */
  get #leaf() {
    const chosenId = this.summary.leafId;
    let leaf = this.#liveChildren(chosenId).at(-1) ?? this.#liveAncestor(chosenId);
    for (let next; (next = this.#liveChildren(leaf?.id ?? null).at(-1)); ) leaf = next;
    return leaf;
  }

  /** The message with this id, or if that is deleted its nearest ancestor that is not. */
  #liveAncestor(id) {
    let message = this.message(id);
    while (message?.deletedAt) message = this.message(message.parentId);
    return message;
  }

  #liveChildren(id) {
    return (this.#children.get(id) ?? []).flatMap((child) => (child.deletedAt ? this.#liveChildren(child.id) : child));
  }
}

/** What is left of a deleted message for good. `true` is no key in IndexedDB, so it leaves the index of messages to erase. */
export const erased = ({ key, id, parentId, role, createdAt }) => ({ key, id, parentId, role, createdAt, parts: [], deletedAt: true });

/** Makes `target` equal to `source`, for those who hold it. */
export function replaceFields(target, source) {
  for (const name of Object.keys(target)) if (!(name in source)) delete target[name];
  return Object.assign(target, source);
}
