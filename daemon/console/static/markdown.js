// The Markdown that models write, as DOM nodes. HTML stays text, and an image is only a link to it.
// Every pattern's reach is bounded, as is nesting, so that no answer can freeze the page.

import { el } from "./dom.js";

const MAX_DEPTH = 8;
const MAX_COLUMNS = 32;
const FENCE = /^ {0,3}(`{3,}(?=[^`]{0,80}$)|~{3,})/;
const HEADING = /^(#{1,6}) (.*)/s;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,80} ?$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)]) /;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]#|<>!])/,
    /(?<!`)(?<ticks>`{1,3})(?<code>[^`\n][^\n]{0,500}?)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]\n]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,100}\)){1,2000})\)/,
    /(?<bare>https?:\/\/[^\s<>()"]{0,2000}[^\s<>()".,;:!?'*_])/,
    /\*\*(?<strong>\S(?:[^\n]{0,500}?\S)??)\*\*(?!\*)/,
    /~~(?<del>[^\s~][^~\n]{0,500})~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:[^\n]{0,500}?[^\s*_])??)\k<mark>(?![\w*])/,
  ].map((each) => each.source).join("|"),
  "g",
);

function link(target, label) {
  const href = /^(https?:\/\/|mailto:)/i.test(target) && target;
  return href && el("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}

function inline(text, depth) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(INLINE)) {
    const { escaped, code, label, target, bare, ...marks } = match.groups;
    const tag = ["strong", "del", "em"].find((name) => marks[name]);
    let node = escaped;
    if (code) node = el("code", {}, code);
    else if (target || bare) node = link(target ?? bare, label || target || bare);
    else if (tag) node = el(tag, {}, inline(marks[tag], depth + 1));
    nodes.push(text.slice(done, match.index), node || match[0]);
    done = match.index + match[0].length;
  }
  return [...nodes, text.slice(done)];
}

const cells = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());

function opensTable(line, next) {
  if (!line.includes("|") || !next?.includes("|")) return false;
  const rule = cells(next);
  return rule.length <= MAX_COLUMNS && rule.every((cell) => /^:?-+:?$/.test(cell));
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [el("p", {}, lines.join("\n"))];
  const nodes = [];
  let at = 0;
  const take = (belongs) => {
    const start = at;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(start, at);
  };
  const opensBlock = (line) =>
    [FENCE, HEADING, RULE, QUOTE, ITEM].some((each) => each.test(line)) || opensTable(line, lines[at + 1]);

  function list(first) {
    const items = [];
    for (let item; (item = ITEM.exec(lines[at] ?? "")) && !item[2] === !first[2] && !RULE.test(lines[at]); ) {
      const opening = lines[at++].slice(item[0].length);
      const indent = new RegExp(`^ {${item[1].length + 2},${item[0].length}}`);
      const rest = take((line) => !line.trim() || indent.test(line)).map((line) => line.replace(indent, ""));
      items.push(el("li", {}, blocks([opening, ...rest], depth + 1)));
    }
    return el(first[2] ? "ol" : "ul", { start: first[2] }, items);
  }

  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (!line.trim()) at++;
    else if ((match = FENCE.exec(line))) {
      at++;
      nodes.push(el("pre", { tabindex: 0 }, el("code", {}, take((each) => !each.trim().startsWith(match[1])).join("\n"))));
      at++;
    } else if ((match = HEADING.exec(line))) {
      nodes.push(el(`h${Math.min(6, match[1].length + 2)}`, {}, inline(match[2], depth)));
      at++;
    } else if (RULE.test(line)) {
      nodes.push(el("hr"));
      at++;
    } else if (QUOTE.test(line)) {
      const quoted = take((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      nodes.push(el("blockquote", {}, blocks(quoted, depth + 1)));
    } else if ((match = ITEM.exec(line))) nodes.push(list(match));
    else if (opensTable(line, lines[at + 1])) {
      const [head, , ...body] = take((each) => each.includes("|"));
      const row = (each, tag) => el("tr", {}, cells(each).map((cell) => el(tag, {}, inline(cell, depth))));
      const table = el("table", {}, el("thead", {}, row(head, "th")), el("tbody", {}, body.map((each) => row(each, "td"))));
      nodes.push(el("div", { class: "scrolls", tabindex: 0 }, table));
    } else nodes.push(el("p", {}, inline(take((each) => each.trim() && !opensBlock(each)).join("\n"), depth)));
  }
  return nodes;
}

export const markdown = (text) => blocks(text.split(/\r\n?|\n/), 0);
