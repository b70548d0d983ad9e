// A block of code, highlighted by highlight.js, with a button that copies it.

import highlighter from "../vendor/highlight.min.js";
import { copyButton, el } from "./dom.js";

const MAX_HIGHLIGHTED_CHARACTERS = 30_000; // More would hold the page up.

/** Nodes from the highlighter's tree of tokens. Its usual result is a string of HTML, which the page's policy rules out. */
function nodesOf(token) {
  if (typeof token === "string") return token;
  const children = token.children.map(nodesOf);
  return token.scope ? el("span", { "data-scope": token.scope.split(".")[0] }, children) : children;
}

export function codeBlock(text, language = "") {
  const code = text.replace(/\n$/, "");
  const isHighlighted = highlighter.getLanguage(language) && code.length <= MAX_HIGHLIGHTED_CHARACTERS;
  const result = isHighlighted && highlighter.highlight(code, { language });
  const highlighted = result && el("code", {}, nodesOf(result._emitter.rootNode));
  const isWhole = highlighted && highlighted.textContent === code; // A grammar that gives up leaves a partial tree.
  return el(
    "div",
    { class: "code" },
    el("div", { class: "row" }, el("span", { class: "hint" }, language), copyButton(() => code, "the code")),
    el("pre", { tabindex: 0 }, isWhole ? highlighted : el("code", {}, code)),
  );
}
