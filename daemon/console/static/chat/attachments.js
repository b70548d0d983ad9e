// Files in a message: choosing, pasting and dropping them, turning them into parts, and drawing those parts.

import { $, button, el } from "../render/dom.js";
import { notify } from "../render/notices.js";
import { counted } from "../render/numbers.js";
import { readText } from "../store/text-file.js";

const MAX_FILE_BYTES = 2 * 2 ** 20;
const MAX_FILES = 32; // in one message

/** Each reader resolves to a part, or to null if the file is not of its kind. They are tried in order. */
const READERS = [
  async (file) => {
    const text = await readText(file);
    return text === null ? null : { type: "file", name: file.name, text };
  },
];

/** For each type of part, what shows it. */
const VIEWS = {
  file({ name, text }) {
    const lines = counted(text.replace(/\n$/, "").split("\n").length, "line");
    const node = el("details", {}, el("summary", {}, `${name} · ${lines}`));
    node.addEventListener("toggle", () => node.append(el("pre", { tabindex: 0 }, text)), { once: true });
    return node;
  },
};

/** An attached part. With `onRemove`, it has a button for that. */
export const attachmentNode = (part, onRemove) =>
  el("div", { class: "attachment" }, VIEWS[part.type](part), onRemove && button("✕", onRemove, { "aria-label": `Remove ${part.name}` }));

async function partFrom(file) {
  if (file.size > MAX_FILE_BYTES) throw new Error(`It is larger than ${MAX_FILE_BYTES / 2 ** 20} MiB.`);
  if (!file.size) throw new Error("It is empty.");
  for (const read of READERS) {
    const part = await read(file);
    if (part) return part;
  }
  throw new Error("Only text files can be attached.");
}

/** Resolves to the parts of those files that can be attached, and says why the others cannot. */
export async function partsFromFiles(files, attachedCount) {
  const parts = [];
  const refusals = [];
  for (const file of files) {
    try {
      if (attachedCount + parts.length >= MAX_FILES) throw new Error(`A message holds at most ${MAX_FILES} files.`);
      parts.push(await partFrom(file));
    } catch (error) {
      refusals.push(`${file.name} was not attached. ${error instanceof DOMException ? "It could not be read." : error.message}`);
    }
  }
  const others = refusals.length > 1 ? ` ${counted(refusals.length - 1, "other file")} could not be attached either.` : "";
  if (refusals.length) notify(refusals[0] + others, { isError: true });
  return parts;
}

/** Calls `onFiles` with the files that the user chooses, pastes into the message box, or drops on the chat. */
export function watchForFiles(onFiles) {
  const chooser = $("#attach-files");
  $("#attach").addEventListener("click", () => chooser.click());
  chooser.addEventListener("change", () => {
    onFiles([...chooser.files]);
    chooser.value = "";
  });
  $("#message").addEventListener("paste", (event) => {
    const files = [...event.clipboardData.files];
    // An office program copies text together with a picture of it.
    const isCopiedText = event.clipboardData.types.includes("text/html") && event.clipboardData.getData("text/plain");
    if (!files.length || isCopiedText) return;
    event.preventDefault();
    onFiles(files);
  });
  $("#chat").addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  $("#chat").addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    onFiles([...event.dataTransfer.files]);
  });
}
