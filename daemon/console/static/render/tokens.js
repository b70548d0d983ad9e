// An answer as its tokens, shaded by how unlikely each was, with the alternatives to the one that the user picks.
//
// One character may take several tokens. Those are shown as one span, and picking it lists the alternatives to each of them.

import { el } from "./dom.js";
import { percent } from "./numbers.js";

const KEY_STEPS = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1, Home: -Infinity, End: Infinity };
const MAX_TOKENS_OF_CHARACTER = 8; // A longer run of broken bytes is not on its way to a character.

const probability = (entries) => Math.exp(entries.reduce((sum, entry) => sum + entry.logprob, 0));
const bytesOf = (entries) => entries.flatMap((entry) => entry.bytes);
const hex = (bytes) => `‹${bytes.map((byte) => byte.toString(16).toUpperCase().padStart(2, "0")).join(" ")}›`;
const visible = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "⇥").replaceAll(" ", "·");

/** The text of these bytes, or null if they are not whole characters. With `stream`, the last character may be unfinished. */
function decode(bytes, options) {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(new Uint8Array(bytes), options);
  } catch {
    return null;
  }
}

/** Bytes as text, with those that are no whole character in hexadecimal. */
function readable(bytes, show = (text) => text) {
  const start = decode(bytes, { stream: true }) ?? "";
  const rest = bytes.slice(new TextEncoder().encode(start).length);
  return show(start) + (rest.length ? hex(rest) : "");
}

export class TokenView {
  #groups = []; // each is the entries of one span
  #entryCount = 0;
  #chosen = -1;
  #text = el("div", { class: "tokens", role: "group", tabindex: 0, "aria-label": "Tokens: choose one with the arrow keys" });
  #detail = el("div", { class: "alternatives", "aria-live": "polite" }, el("p", { class: "hint" }, "Shaded tokens were less likely. Choose one to see its alternatives."));
  node = el("div", {}, this.#text, this.#detail);

  constructor() {
    this.#text.addEventListener("keydown", (event) => {
      if (!(event.key in KEY_STEPS) || !this.#groups.length) return;
      event.preventDefault();
      this.#choose(Math.max(0, Math.min(this.#groups.length - 1, this.#chosen + KEY_STEPS[event.key])));
    });
  }

  /** Adds those of `entries` that are new. They are the items of a choice's `logprobs.content`. */
  draw(entries) {
    for (const entry of entries.slice(this.#entryCount)) this.#add(entry);
    this.#entryCount = entries.length;
  }

  #add(entry) {
    const last = this.#groups.at(-1);
    const isUnfinished = last && last.length < MAX_TOKENS_OF_CHARACTER && decode(bytesOf(last)) === null;
    if (isUnfinished && decode(bytesOf([...last, entry]), { stream: true }) !== null) {
      last.push(entry);
      this.#text.lastChild.remove();
    } else this.#groups.push([entry]);
    const index = this.#groups.length - 1;
    const group = this.#groups[index];
    const style = { "--improbability": (1 - probability(group)).toFixed(2) };
    const title = percent(probability(group), 1) + (group.length > 1 ? `, over ${group.length} tokens` : "");
    this.#text.append(el("span", { style, title, onclick: () => this.#choose(index) }, readable(bytesOf(group))));
  }

  #choose(index) {
    const spans = this.#text.children;
    spans[this.#chosen]?.classList.remove("chosen");
    spans[(this.#chosen = index)].classList.add("chosen");
    const group = this.#groups[index];
    this.#detail.replaceChildren(el("div", {}, group.map((_, position) => alternatives(group, position))));
    spans[index].scrollIntoView({ block: "nearest" });
  }
}

/** The likeliest tokens at one position of a group. Each is named by the character that it would complete, if it does. */
function alternatives(group, position) {
  const entry = group[position];
  const character = readable(bytesOf(group));
  const isChosen = (candidate) => candidate.id === entry.id && String(candidate.bytes) === String(entry.bytes);
  const nameOf = (candidate) => {
    if (group.length > 1 && isChosen(candidate)) return `${visible(character)} ${hex(entry.bytes)}`;
    const completed = position > 0 && decode(bytesOf([...group.slice(0, position), candidate]));
    return completed ? visible(completed) : readable(candidate.bytes, visible) || "(control token)";
  };
  const candidates = entry.top_logprobs.some(isChosen) ? entry.top_logprobs : [...entry.top_logprobs, entry];
  const rows = candidates.map((candidate) =>
    el(
      "li",
      { "aria-current": isChosen(candidate) && "true" },
      el("code", {}, nameOf(candidate)),
      el("span", { class: "meter" }, el("i", { style: { width: `${100 * probability([candidate])}%` } })),
      el("span", {}, percent(probability([candidate]), 1)),
    ),
  );
  return el("section", {}, group.length > 1 && el("p", { class: "hint" }, `${character}: token ${position + 1} of ${group.length}`), el("ol", {}, rows));
}
