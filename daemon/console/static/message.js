// One turn of the conversation, and its nodes.

import { copyButton, count, el, patch } from "./dom.js";
import { markdown } from "./markdown.js";
import { TokenView } from "./tokens.js";

export class Message {
  #text = el("div", { class: "text" });
  #reasoningText = el("p");
  #reasoningBox = el("details", { class: "thinking", hidden: true }, el("summary", {}, "Reasoning"), this.#reasoningText);
  #footer = el("footer");
  #tokens = null;

  /** `data` is what is kept across a reload: role, content, and for an answer its reasoning, timings and ending. */
  constructor(data) {
    this.data = data;
    const isUser = data.role === "user";
    this.node = el("article", { class: data.role, "aria-label": isUser ? "You" : "Answer" }, this.#reasoningBox, this.#text, this.#footer);
    this.draw();
  }

  /** Adds one streamed chunk of a chat completion. It shows at the next `draw`. */
  addEvent(event) {
    const data = this.data;
    data.timings = event.timings ?? data.timings;
    for (const { delta, logprobs, finish_reason } of event.choices) {
      if (!data.content && (delta.content || (delta.reasoning_content && !data.reasoning))) this.#reasoningBox.open = !delta.content;
      data.content += delta.content ?? "";
      data.reasoning = (data.reasoning ?? "") + (delta.reasoning_content ?? "");
      if (finish_reason === "length") data.ending = "Reached the length limit";
      for (const entry of logprobs?.content ?? []) {
        if (!this.#tokens) {
          this.#text.after((this.#tokens = new TokenView()).node);
          this.#text.hidden = true;
        }
        this.#tokens.add(entry);
      }
    }
  }

  draw() {
    const { role, content, reasoning } = this.data;
    this.#reasoningBox.hidden = !reasoning;
    if (reasoning && this.#reasoningText.textContent !== reasoning) this.#reasoningText.textContent = reasoning;
    if (!this.#text.hidden) patch(this.#text, role === "user" ? [el("p", {}, content)] : markdown(content));
  }

  /** Draws a whole answer, with its buttons and timings. */
  finish(regenerate) {
    this.draw();
    const { timings, ending } = this.data;
    const facts = timings
      ? [
          `${count(timings.predicted_n)} tokens`,
          timings.predicted_per_second > 0 && `${count(timings.predicted_per_second, 1)}/s`,
          `prompt ${count(timings.prompt_n + timings.cache_n)}, ${count(timings.cache_n)} cached`,
        ]
      : [];
    const toggle = ({ currentTarget }) => {
      this.#tokens.node.hidden = this.#text.hidden;
      currentTarget.ariaPressed = this.#text.hidden = !this.#text.hidden;
      this.draw();
    };
    const buttons = [
      copyButton(() => this.data.content, "the answer"),
      this.#tokens && el("button", { class: "quiet", "aria-pressed": "true", onclick: toggle }, "Probabilities"),
      el("button", { class: "quiet regenerate", onclick: regenerate }, "Regenerate"),
    ];
    this.#footer.append(...buttons.filter(Boolean), el("span", { class: "hint" }, [ending, ...facts].filter(Boolean).join(" · ")));
  }
}
