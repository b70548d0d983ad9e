// Helpers for building the page.
// Pages are built from nodes, and strings become text nodes: nothing here parses markup.

export const $ = (selector, root = document) => root.querySelector(selector);

function fillNode(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") for (const property of Object.entries(value)) node.style.setProperty(...property);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (child !== false && child != null) node.append(child);
  return node;
}

/** An HTML element. An attribute named on... is a listener, and one that is false or null is left out, as such a child is. */
export const el = (tag, attributes = {}, ...children) => fillNode(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fillNode(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replaces only the children that differ, so that a selection in the others survives. */
export function replaceChanged(parent, nodes) {
  const old = [...parent.childNodes];
  nodes.forEach((node, index) => {
    if (!old[index]) parent.append(node);
    else if (!old[index].isEqualNode(node)) old[index].replaceWith(node);
  });
  for (const node of old.slice(nodes.length)) node.remove();
}

/** Replaces a node's children with `nodes`, moving only those that are not in place. The others keep their focus and selection. */
export function arrangeChildren(parent, nodes) {
  const kept = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!kept.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** Like `replaceChildren`, but the focus goes to the new control with the same `data-focus` as the one that had it. */
export function replaceKeepingFocus(parent, nodes) {
  const name = parent.contains(document.activeElement) && document.activeElement.dataset.focus;
  parent.replaceChildren(...nodes.filter(Boolean));
  if (name) $(`[data-focus="${CSS.escape(name)}"]`, parent)?.focus({ preventScroll: true });
}

/** Sets a node's text only if it differs, so that a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** A small button. The second click of a double click is ignored, since by then another button may lie under the pointer. */
export function button(text, action, attributes = {}) {
  const onclick = (event) => event.detail < 2 && action(event);
  return el("button", { type: "button", class: "quiet", "data-focus": text, onclick, ...attributes }, text);
}

/** Offers a file to save. */
export function download(blob, name) {
  const href = URL.createObjectURL(blob);
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** A button that copies what `text()` returns. `what` names that for screen readers. */
export function copyButton(text, what) {
  const control = el("button", { type: "button", class: "quiet", "data-focus": "Copy", "aria-label": `Copy ${what}` }, "Copy");
  control.addEventListener("click", async () => {
    let isCopied = true;
    try {
      await navigator.clipboard.writeText(text());
    } catch {
      // The clipboard API needs HTTPS, which a daemon on a local network seldom has.
      const field = el("textarea", { class: "unseen", readonly: true }, text());
      control.after(field);
      field.select();
      isCopied = document.execCommand("copy");
      field.remove();
      control.focus();
    }
    control.textContent = isCopied ? "Copied" : "Not allowed";
    setTimeout(() => (control.textContent = "Copy"), 1500);
  });
  return control;
}

export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

/** Whether there is a mouse, and so probably a keyboard that does not cover the page. */
export const hasKeyboard = () => matchMedia("(pointer: fine)").matches;
