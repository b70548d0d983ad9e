// Markdown, parsed by markdown-it and drawn as nodes from its tokens. HTML stays text, and a picture becomes a link.
//
// Models write mathematics and code outside fences, where strict Markdown drops characters. So this departs from CommonMark to
// keep `x**2 + y**2`, `__init__`, `\(x\)`, `&amp;`, `[1]: https://…` and the indentation of lines as they were written.

import MarkdownIt from "../vendor/markdown-it.esm.min.mjs";
import { codeBlock } from "./code.js";
import { arrangeChildren, el } from "./dom.js";

const ESCAPABLE = "*_`|#~$"; // Before any other character, a backslash is shown.

const parser = new MarkdownIt({ html: false, linkify: true }).disable(["entity", "newline", "reference", "text_join"]);
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // or main.py would be a link
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
parser.inline.ruler.before("escape", "line_continuation", (state, isProbing) => {
  if (!state.src.startsWith("\\\n", state.pos)) return false; // as in a shell command, where CommonMark sees a line break
  if (!isProbing) state.pending += "\\";
  state.pos++;
  return true;
});
parser.inline.State = class extends parser.inline.State {
  scanDelims(start, canSplitWord) {
    const run = super.scanDelims(start, canSplitWord);
    const [before, mark, after] = [this.src[start - 1] ?? " ", this.src[start], this.src[start + run.length] ?? " "];
    const isDunder = mark === "_" && run.length > 1;
    const followsOperand = mark === "*" && /[a-z0-9)\]}/.]/i.test(before);
    const isOperator = followsOperand && /[a-z0-9(]/i.test(after);
    const isFilePattern = mark === "*" && (before === "/" || after === "/" || /^\.\w/.test(this.src.slice(start + run.length, start + run.length + 2)));
    const isText = isDunder || isOperator || isFilePattern;
    return { ...run, can_open: run.can_open && !isText && !followsOperand, can_close: run.can_close && !isText };
  }
};

const link = (href, ...children) => el("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);

/** The element that an opening token starts. No attribute is copied from the text but those named here. */
function containerFor(token) {
  if (token.type === "link_open") return link(token.attrGet("href"));
  if (token.type === "heading_open") return el(`h${Math.min(6, Number(token.tag[1]) + 2)}`); // below the page's own headings
  if (token.type === "list_item_open") return el("li", { value: token.info || null, class: token.info.length > 2 && "long-number" });
  const alignment = /left|right|center/.exec(token.attrGet("style") ?? "")?.[0];
  return el(token.tag, alignment ? { style: { "text-align": alignment } } : {});
}

/** What a token that neither opens nor closes becomes. `lines` are those of the whole text. */
function leafFor(token, lines) {
  switch (token.type) {
    case "inline": {
      const isInTopParagraph = token.level === 1 && token.map && lines[token.map[0]].trim() === token.content.split("\n", 1)[0].trim();
      return [isInTopParagraph ? /^[ \t]*/.exec(lines[token.map[0]])[0] : "", ...nodesOf(token.children, lines)];
    }
    case "fence":
      return [codeBlock(token.content, token.info.trim().split(/\s/)[0].slice(0, 40))];
    case "code_block": // It is often the rest of a function whose first line was taken for a paragraph.
      return [codeBlock(token.level ? token.content : lines.slice(...token.map).join("\n"))];
    case "code_inline":
      return [el("code", {}, token.content)];
    case "image":
      return [link(token.attrGet("src"), token.content || token.attrGet("src"))];
    case "text_special":
      return [ESCAPABLE.includes(token.content) ? token.content : token.markup];
    case "hr":
      return [el("hr")];
    default:
      return [token.content];
  }
}

/** Whether a row has more cells than the heading, as when its code holds a pipe. A table would drop those. */
function hasExtraCells([heading, , ...rows]) {
  const cellCount = (line) => line.replace(/^[\s>]*\|?|(?<!\\)\|\s*$/g, "").split(/(?<!\\)\|/).length;
  return rows.some((row) => cellCount(row) > cellCount(heading));
}

function nodesOf(tokens, lines) {
  const open = [document.createDocumentFragment()];
  let isSkippingTable = false;
  for (const token of tokens) {
    if (isSkippingTable) isSkippingTable = token.type !== "table_close";
    else if (token.type === "table_open" && hasExtraCells(lines.slice(...token.map))) {
      open.at(-1).append(el("p", {}, lines.slice(...token.map).join("\n")));
      isSkippingTable = true;
    } else if (token.nesting < 0) open.pop();
    else if (token.nesting === 0) open.at(-1).append(...leafFor(token, lines));
    else {
      const container = containerFor(token);
      open.at(-1).append(token.tag === "table" ? el("div", { class: "scrolls", tabindex: 0 }, container) : container);
      open.push(container);
    }
  }
  return [open[0]];
}

/** The tokens of each top-level block. */
function blocksOf(tokens) {
  const blocks = [];
  for (const token of tokens) {
    if (token.level === 0 && token.nesting >= 0) blocks.push([]);
    blocks.at(-1).push(token);
  }
  return blocks;
}

/** A text that may grow. Only the blocks that have changed are drawn again, so a selection in the others survives. */
export class MarkdownView {
  node = el("div", { class: "text" });
  #blocks = []; // of {source, node}
  #text = "";

  draw(text) {
    if (text === this.#text) return;
    this.#text = text;
    const lines = text.split(/\r\n?|\n/);
    this.#blocks = blocksOf(parser.parse(text, {})).map((tokens, index) => {
      const source = lines.slice(...tokens[0].map).join("\n");
      return this.#blocks[index]?.source === source ? this.#blocks[index] : { source, node: nodesOf(tokens, lines)[0].firstChild };
    });
    arrangeChildren(this.node, this.#blocks.map((block) => block.node));
  }
}
