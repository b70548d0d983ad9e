// The typed parts that a message is made of, as data. chat/attachments.js makes parts from files, and draws them.

import { isImageUrl } from "./image-file.js";

export const isText = (value) => typeof value === "string";

/** A fence that nothing in the text can close. */
function fenceFor(text) {
  const longestRun = (text.match(/`+/g) ?? []).reduce((longest, run) => Math.max(longest, run.length), 2);
  return "`".repeat(longestRun + 1);
}

/** For each type: whether an imported part is sound, the text that a search looks in, and the part as the chat API takes it. */
export const PART_TYPES = {
  text: {
    isValid: (part) => isText(part.text),
    searchText: (part) => part.text,
    toRequest: (part) => ({ type: "text", text: part.text }),
  },
  file: {
    isValid: (part) => isText(part.name) && isText(part.text),
    searchText: (part) => `${part.name}\n${part.text}`,
    toRequest({ name, text }) {
      const fence = fenceFor(text);
      return { type: "text", text: `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}\n` };
    },
  },
  image: {
    isValid: (part) => isText(part.name) && isImageUrl(part.url),
    searchText: (part) => part.name,
    toRequest: ({ url }) => ({ type: "image_url", image_url: { url } }),
  },
};

export const isValidPart = (part) => Object.hasOwn(PART_TYPES, part?.type) && PART_TYPES[part.type].isValid(part);
export const searchText = (parts) => parts.map((part) => PART_TYPES[part.type].searchText(part)).join("\n");
export const attachmentsOf = (parts) => parts.filter((part) => part.type !== "text");

/** What was typed or generated, without the attachments. */
export const plainText = (parts) => parts.map((part) => (part.type === "text" ? part.text : "")).join("");

/** A message's parts: the attachments, and then the text about them. */
export const partsOf = (text, attachments = []) => [...attachments, ...(text ? [{ type: "text", text }] : [])];

/** A message's `content` for the chat API: a string, unless a part is more than text. */
export function requestContent(parts) {
  const content = parts.map((part) => PART_TYPES[part.type].toRequest(part));
  return content.every((part) => part.type === "text") ? content.map((part) => part.text).join("\n") : content;
}
