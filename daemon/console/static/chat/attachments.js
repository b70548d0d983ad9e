// Files in a message: choosing, pasting and dropping them, turning them into parts, and drawing those parts.

import { $, button, el } from "../render/dom.js";
import { notify } from "../render/notices.js";
import { counted } from "../render/numbers.js";
import { readImage } from "../store/image-file.js";
import { readText } from "../store/text-file.js";

const MAX_TEXT_BYTES = 2 * 2 ** 20;
const MAX_IMAGE_BYTES = 32 * 2 ** 20;
const MAX_FILES = 32; // in one message
const MAX_NAMED_REFUSALS = 4;

/** For each type of part, what shows it. */
const VIEWS = {
  file({ name, text }) {
    const lines = counted(text.replace(/\n$/, "").split("\n").length, "line");
    const node = el("details", {}, el("summary", {}, `${name} · ${lines}`));
    node.addEventListener("toggle", () => node.append(el("pre", { tabindex: 0 }, text)), { once: true });
    return node;
  },
  image: ({ name, url }) => el("img", { src: url, alt: name, title: name }),
};

/** An attached part. With `onRemove`, it has a button for that. */
export const attachmentNode = (part, onRemove) =>
  el("div", { class: "attachment" }, VIEWS[part.type](part), onRemove && button("✕", onRemove, { "aria-label": `Remove ${part.name}` }));

function checkSize(file, maxBytes) {
  if (file.size > maxBytes) throw new Error(`It is larger than ${maxBytes / 2 ** 20} MiB.`);
  if (!file.size) throw new Error("It is empty.");
}

async function partFrom(file, takesImages) {
  const isImage = file.type.startsWith("image/") && file.type !== "image/svg+xml"; // That one is text.
  if (isImage && !takesImages) throw new Error("This model does not take pictures.");
  checkSize(file, isImage ? MAX_IMAGE_BYTES : MAX_TEXT_BYTES);
  if (isImage) {
    const url = await readImage(file);
    if (!url) throw new Error("This browser cannot read it. Save it as JPEG or PNG.");
    return { type: "image", name: file.name, url };
  }
  const text = await readText(file);
  if (text === null) throw new Error(`Only text files${takesImages ? " and pictures" : ""} can be attached.`);
  return { type: "file", name: file.name, text };
}

/** Resolves to the parts of those files that can be attached, and says why the others cannot. */
export async function partsFromFiles(files, attachedCount, takesImages) {
  const parts = [];
  const refusals = [];
  for (const file of files) {
    try {
      if (attachedCount + parts.length >= MAX_FILES) throw new Error(`A message holds at most ${MAX_FILES} files.`);
      parts.push(await partFrom(file, takesImages));
    } catch (error) {
      refusals.push(`${file.name} was not attached. ${error instanceof DOMException ? "It could not be read." : error.message}`);
    }
  }
  const unnamed = refusals.splice(MAX_NAMED_REFUSALS).length;
  if (unnamed) refusals.push(`${counted(unnamed, "other file")} could not be attached either.`);
  if (refusals.length) notify(refusals.join(" "), { isError: true });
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
