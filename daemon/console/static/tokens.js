// An answer as its tokens, shaded by how unlikely candidate was, with the alternatives to the chosen one.

import { el, percent } from "./dom.js";

const KEY_STEPS = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1, Home: -Infinity, End: Infinity };
const probability = (entry) => Math.exp(entry.logprob);
const visible = (token) => token.replaceAll("\n", "↵").replaceAll("\t", "⇥").replaceAll(" ", "·");

export class TokenView {
  #entries = [];
  #decoder = new TextDecoder(); // a character may span tokens
  #chosen = -1;
  #text = el("div", { class: "tokens", role: "group", tabindex: 0, "aria-label": "Tokens: choose one with the arrow keys" });
  #detail = el("div", { class: "alternatives", "aria-live": "polite" }, el("p", { class: "hint" }, "Shaded tokens were less likely. Choose one to see its alternatives."));
  node = el("div", {}, this.#text, this.#detail);

  constructor() {
    this.#text.addEventListener("keydown", (event) => {
      if (!(event.key in KEY_STEPS) || !this.#entries.length) return;
      event.preventDefault();
      this.#choose(Math.max(0, Math.min(this.#entries.length - 1, this.#chosen + KEY_STEPS[event.key])));
    });
  }

  /** Appends a token. `entry` is an item of a choice's `logprobs.content`. */
  add(entry) {
    const index = this.#entries.push(entry) - 1;
    const text = this.#decoder.decode(new Uint8Array(entry.bytes ?? []), { stream: true });
    const style = { "--improbability": (1 - probability(entry)).toFixed(2) };
    this.#text.append(el("span", { style, title: percent(probability(entry), 1), onclick: () => this.#choose(index) }, text));
  }

  #choose(index) {
    const spans = this.#text.children;
    spans[this.#chosen]?.classList.remove("chosen");
    spans[(this.#chosen = index)].classList.add("chosen");
    const entry = this.#entries[index];
    const isChosen = (candidate) => candidate.id === entry.id && candidate.token === entry.token;
    const shown = entry.top_logprobs.some(isChosen) ? entry.top_logprobs : [...entry.top_logprobs, entry];
    const rows = shown.map((candidate) =>
      el(
        "li",
        { "aria-current": isChosen(candidate) && "true" },
        el("code", {}, visible(candidate.token)),
        el("span", { class: "meter" }, el("i", { style: { width: `${100 * probability(candidate)}%` } })),
        el("span", {}, percent(probability(candidate), 1)),
      ),
    );
    this.#detail.replaceChildren(el("ol", {}, rows));
    spans[index].scrollIntoView({ block: "nearest" });
  }
}
