// Helpers for building the page, for storage and for numbers.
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
export function patch(parent, nodes) {
  const old = [...parent.childNodes];
  nodes.forEach((node, index) => {
    if (!old[index]) parent.append(node);
    else if (!old[index].isEqualNode(node)) old[index].replaceWith(node);
  });
  for (const node of old.slice(nodes.length)) node.remove();
}

/** One value in localStorage or sessionStorage. It never throws, though storage may be full, switched off, or written by another release. */
export function stored(storage, name) {
  const key = `treadle:${location.pathname}:${name}`;
  return {
    get() {
      try {
        const found = JSON.parse(window[storage].getItem(key));
        return found.version === 1 ? found.value : undefined;
      } catch {
        return undefined;
      }
    },
    set(value) {
      try {
        window[storage].setItem(key, JSON.stringify({ version: 1, value }));
      } catch {}
    },
  };
}

/** A button that copies what `text()` returns. `what` names that for screen readers. */
export function copyButton(text, what) {
  const button = el("button", { type: "button", class: "quiet", "aria-label": `Copy ${what}` }, "Copy");
  button.addEventListener("click", async () => {
    let isCopied = true;
    try {
      await navigator.clipboard.writeText(text());
    } catch {
      // The clipboard API needs HTTPS, which a daemon on a local network seldom has.
      const field = el("textarea", { class: "unseen" }, text());
      button.after(field);
      field.select();
      isCopied = document.execCommand("copy");
      field.remove();
      button.focus();
    }
    button.textContent = isCopied ? "Copied" : "Not allowed";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}

export const count = (value, digits = 0) => value.toLocaleString("en", { maximumFractionDigits: digits });
export const percent = (share, digits = 0) => `${count(100 * share, digits)}%`;
export const bytes = (size) => (size >= 10 * 2 ** 30 ? `${count(size / 2 ** 30, 1)} GiB` : `${count(size / 2 ** 20)} MiB`);
export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
