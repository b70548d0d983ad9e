// Lines at the foot of the page: what has just happened, and an offer to undo it.

import { $, button, el } from "./dom.js";

const SHOWN_MS = 30_000;
const MAX_SHOWN = 3;
const closers = new Map(); // for each passing notice's node, the function that closes it

/** Shows a passing notice. With `undo` it has a button for that, and `onFinal` is called when the offer lapses unused. */
export function notify(text, { undo, onFinal, isError = false } = {}) {
  const cameFrom = document.activeElement;
  const close = (action) => {
    if (!closers.delete(node)) return;
    const hadFocus = node.contains(document.activeElement);
    node.remove();
    if (hadFocus) (cameFrom?.isConnected ? cameFrom : $("main")).focus();
    action?.();
  };
  const node = el(
    "div",
    { class: isError ? "notice problem" : "notice" },
    el("p", {}, text),
    undo && button("Undo", () => close(undo), { class: "undo" }),
    button("✕", () => close(onFinal), { "aria-label": "Dismiss" }),
  );
  closers.set(node, () => close(onFinal));
  $("#notices").append(node);
  node.scrollIntoView({ block: "nearest" });
  const withoutUndo = [...closers.keys()].filter((other) => !$(".undo", other));
  if (withoutUndo.length > MAX_SHOWN) closers.get(withoutUndo[0])();
  const expire = () => (node.matches(":hover, :focus-within") ? setTimeout(expire, SHOWN_MS) : close(onFinal));
  setTimeout(expire, SHOWN_MS);
}

export function closeNotices() {
  for (const close of [...closers.values()]) close();
}

/** Says something to screen readers only. */
export function announce(text) {
  $("#announcer").textContent = text;
}
