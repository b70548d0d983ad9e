// One message on the page: its text, reasoning, attachments, buttons and editor.

import { $, arrangeChildren, button, copyButton, el, replaceKeepingFocus, setText } from "../render/dom.js";
import { MarkdownView } from "../render/markdown.js";
import { count, counted } from "../render/numbers.js";
import { TokenView } from "../render/tokens.js";
import { attachmentsOf, plainText } from "../store/parts.js";
import { attachmentNode } from "./attachments.js";
import { fitToText } from "./composer.js";

const ENDINGS = new Map([
  ["length", "Reached the length limit"],
  ["stopped", "Stopped"],
  ["broken", "Broken off"],
  ["unfinished", "Unfinished"],
]);

function factsOf({ timings, ending, model }) {
  const speeds = timings && [
    counted(timings.predicted_n, "token"),
    timings.predicted_per_second > 0 && `${count(timings.predicted_per_second, 1)}/s`,
    `prompt ${count(timings.prompt_n + timings.cache_n)}, ${count(timings.cache_n)} cached`,
  ];
  return [ENDINGS.get(ending), model, ...(speeds || [])].filter(Boolean).join(" · ");
}

function leftOutLine({ leftOut, limitTokens }) {
  const what = leftOut === 1 ? "The oldest message was" : `The ${count(leftOut)} oldest messages were`;
  return `${what} left out of this answer's prompt, to fit the model's context of ${count(limitTokens)} tokens.`;
}

export class MessageView {
  #actions;
  #markdown = new MarkdownView();
  #question = el("div", { class: "text" }, el("p"));
  #attachments = el("div", { class: "attachments" });
  #reasoning = el("details", { class: "thinking" }, el("summary", {}, "Reasoning"), el("p"));
  #leftOut = el("p", { class: "left-out hint" });
  #status = el("p", { class: "waiting hint", role: "status" });
  #footer = el("footer");
  #editor = null;
  #tokens = null;
  #showsTokens = false;
  #wasReasoning = false;
  #drawn = {}; // what each part of the view was last drawn from

  /** `actions` are the chat view's: showVersion, answer, regenerate, resume, remove, setEdit and saveEdit. */
  constructor(message, actions) {
    this.message = message;
    this.#actions = actions;
    this.node = el("article", { class: `${message.role} undrawn`, tabindex: -1, "aria-label": message.role === "user" ? "You" : "Answer" });
  }

  get isDrawn() {
    return !this.node.classList.contains("undrawn");
  }

  /** Shows only the plain text, which costs little and which the browser's own search finds. */
  sketch() {
    setText(this.node, plainText(this.message.parts));
  }

  /** `running` is the `RunningAnswer` if this is its message, and `edit` the draft's edit if it is of this message. */
  draw(state) {
    const { message } = this;
    const { running, edit } = state;
    this.node.classList.remove("undrawn");
    this.node.classList.toggle("editing", Boolean(edit));
    this.node.ariaBusy = running && !running.status ? "true" : null;
    if (!edit) this.#editor = null;
    const isNewEditor = edit && !this.#editor;
    if (isNewEditor) this.#editor = this.#makeEditor(edit.text);
    const field = edit && $("textarea", this.#editor);
    if (field && field.value !== edit.text) field.value = edit.text; // Another tab has typed in it.

    if (message.context?.leftOut) setText(this.#leftOut, leftOutLine(message.context));
    setText(this.#status, running?.status ?? "");
    if (!running) this.#drawFooter(state);
    const nodes = [
      message.context?.leftOut > 0 && this.#leftOut,
      message.reasoning && this.#drawReasoning(running),
      this.#drawAttachments(),
      this.#editor ?? this.#drawText(state),
      running ? this.#status : !edit && this.#footer,
    ];
    arrangeChildren(this.node, nodes.filter(Boolean));
    if (isNewEditor) fitToText($("textarea", this.#editor));
  }

  /** Focuses the control with this name, or else the message. */
  focus(name) {
    ($(`[data-focus="${name}"]`, this.node) ?? this.node).focus();
  }

  #hasChanged(name, value) {
    const hasChanged = this.#drawn[name] !== value;
    this.#drawn[name] = value;
    return hasChanged;
  }

  /** The panel opens while the model reasons, and closes when the answer begins. Between those, it is the user's. */
  #drawReasoning(running) {
    const isReasoning = Boolean(running) && !this.message.parts.length;
    if (isReasoning !== this.#wasReasoning || !this.#reasoning.isConnected) this.#reasoning.open = !this.message.parts.length;
    this.#wasReasoning = isReasoning;
    setText($("p", this.#reasoning), this.message.reasoning);
    return this.#reasoning;
  }

  #drawAttachments() {
    const parts = attachmentsOf(this.message.parts);
    if (this.#hasChanged("attachments", parts.length)) this.#attachments.replaceChildren(...parts.map((part) => attachmentNode(part)));
    return parts.length > 0 && this.#attachments;
  }

  #drawText({ showsProbabilities }) {
    const { role, parts, logprobs } = this.message;
    const text = plainText(parts);
    if (role === "user") {
      setText($("p", this.#question), text);
      return text && this.#question;
    }
    if (this.#hasChanged("hasLogprobs", Boolean(logprobs))) {
      this.#tokens = null;
      this.#showsTokens = Boolean(logprobs) && showsProbabilities;
      if (this.#toggle) this.#toggle.ariaPressed = this.#showsTokens;
    }
    if (!this.#showsTokens) {
      this.#markdown.draw(text);
      return this.#markdown.node;
    }
    this.#tokens ??= new TokenView();
    this.#tokens.draw(logprobs);
    return this.#tokens.node;
  }

  get #toggle() {
    return $('[data-focus="Probabilities"]', this.#footer);
  }

  #drawFooter(state) {
    const { message } = this;
    const actions = this.#actions;
    const { versions, isLast, isBusy } = state;
    const isAnswer = message.role === "assistant";
    const index = versions.indexOf(message);
    const facts = isAnswer ? factsOf(message) : "";
    this.#drawn.state = state;
    if (!this.#hasChanged("footer", [versions.map((version) => version.id), isLast, isBusy, facts, Boolean(message.logprobs)].join())) return;

    const action = (text, act, attributes) => button(text, () => act(message), { disabled: isBusy, ...attributes });
    const step = (sign, name, version) => {
      const attributes = { "aria-label": name, "data-focus": name, "aria-disabled": !version && "true", disabled: isBusy };
      return el("button", { type: "button", class: "quiet", onclick: () => version && actions.showVersion(version, name), ...attributes }, sign);
    };
    const toggleTokens = () => {
      this.#toggle.ariaPressed = this.#showsTokens = !this.#showsTokens;
      this.draw(this.#drawn.state);
    };
    replaceKeepingFocus(this.#footer, [
      versions.length > 1 &&
        el(
          "span",
          { class: "versions hint" },
          step("‹", "Previous version", versions[index - 1]),
          `${index + 1} / ${versions.length}`,
          step("›", "Next version", versions[index + 1]),
        ),
      isLast && !isAnswer && action("Answer", actions.answer, { class: "offered" }),
      isLast && isAnswer && message.ending && action("Continue", actions.resume, { class: "offered" }),
      copyButton(() => plainText(message.parts), isAnswer ? "the answer" : "the message"),
      action("Edit", () => actions.setEdit(message, plainText(message.parts))),
      isAnswer && action("Regenerate", actions.regenerate),
      action("Delete", actions.remove),
      message.logprobs && button("Probabilities", toggleTokens, { "aria-pressed": String(this.#showsTokens) }),
      facts && el("span", { class: "facts hint" }, facts),
    ]);
  }

  #makeEditor(text) {
    const { message } = this;
    const actions = this.#actions;
    const isQuestion = message.role === "user";
    const field = el("textarea", { "aria-label": "Edit the message", "data-focus": "editor" });
    field.value = text;
    field.addEventListener("input", () => {
      fitToText(field);
      actions.setEdit(message, field.value);
    });
    const save = (asksAgain) => actions.saveEdit(message, field.value, asksAgain);
    const onkeydown = (event) => {
      if (event.key === "Escape") actions.setEdit(message, null);
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) save(isQuestion);
    };
    const buttons = [
      button("Cancel", () => actions.setEdit(message, null)),
      button("Save", () => save(false), { class: isQuestion ? null : "primary" }),
      isQuestion && button("Save and answer", () => save(true), { class: "primary" }),
    ];
    return el("div", { class: "editor", onkeydown }, field, el("div", { class: "row" }, buttons));
  }
}
