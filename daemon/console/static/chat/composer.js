// The message box. What is typed or attached is the conversation's draft, and is stored as it changes.

import { $, hasKeyboard } from "../render/dom.js";
import { notify } from "../render/notices.js";
import { partsOf } from "../store/parts.js";
import { attachmentNode, partsFromFiles, watchForFiles } from "./attachments.js";

/** Whether a key press means "send". A phone has no Shift-Enter, so there Enter makes a new line. */
export function isSendKey(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return false;
  return hasKeyboard() || event.ctrlKey || event.metaKey;
}

export function fitToText(textarea) {
  textarea.style.height = "auto";
  if (textarea.scrollHeight) textarea.style.height = `${textarea.scrollHeight + textarea.offsetHeight - textarea.clientHeight}px`;
}

export class Composer {
  #input = $("#message");
  #conversation = null;
  #shownParts = null;

  /** `onSend` takes the message's parts, and returns whether it has sent them. */
  constructor({ onSend, onStop, takesImages }) {
    const send = () => {
      const { text, parts } = this.#conversation.draft;
      if ((text.trim() || parts.length) && onSend(partsOf(text, parts))) this.#change({ text: "", parts: [] });
    };
    $("#composer").addEventListener("submit", (event) => {
      event.preventDefault();
      send();
    });
    this.#input.addEventListener("keydown", (event) => {
      if (!isSendKey(event)) return;
      event.preventDefault();
      send();
    });
    this.#input.addEventListener("input", () => this.#change({ text: this.#input.value }));
    $("#stop").addEventListener("click", onStop);
    watchForFiles(async (files) => {
      const conversation = this.#conversation;
      const parts = await partsFromFiles(files, conversation.draft.parts.length, takesImages());
      this.#change({ parts: [...conversation.draft.parts, ...parts] }, conversation);
    });
  }

  /** Stop is a button of its own, so that the second click of a double click on Send cannot stop the answer. */
  show(conversation, isAnswering) {
    this.#conversation = conversation;
    if (!isAnswering && document.activeElement === $("#stop")) (hasKeyboard() ? this.#input : $("#send")).focus();
    $("#stop").hidden = !isAnswering;
    $("#send").ariaDisabled = isAnswering ? "true" : null;
    this.#draw();
  }

  focus() {
    if (hasKeyboard()) this.#input.focus();
  }

  #change(fields, conversation = this.#conversation) {
    conversation.saveDraft(fields);
    this.#draw();
  }

  #draw() {
    const { text, parts } = this.#conversation.draft;
    if (this.#input.value !== text) this.#input.value = text;
    fitToText(this.#input);
    if (parts === this.#shownParts) return;
    this.#shownParts = parts;
    $("#attachments").replaceChildren(...parts.map((part) => attachmentNode(part, () => this.#remove(part))));
  }

  #remove(part) {
    const conversation = this.#conversation;
    this.#change({ parts: conversation.draft.parts.filter((other) => other !== part) });
    $("#attach").focus();
    notify(`Removed ${part.name}.`, { undo: () => this.#change({ parts: [...conversation.draft.parts, part] }, conversation) });
  }
}
