// The messages of the open conversation, and the scrolling that follows an answer.

import { $, arrangeChildren } from "../render/dom.js";
import { MessageView } from "./message.js";

const FOLLOW_PIXELS = 40; // Someone who has scrolled up further than this is reading, and is left there.
const DRAWN_AT_ONCE = 8; // of the last messages. The others are drawn as they come near the screen.
const DRAWING_SHARE = 1 / 4; // of the page's time, at most, goes to drawing a stream

export class Transcript {
  #scroller = $("#scroller");
  #list = $("#messages");
  #actions;
  #views = new Map(); // by message
  #stateOf = null;
  #follows = true;
  #scrollTop = 0;
  #streamed = null; // the message that is waiting to be drawn
  #nextDrawAt = 0;
  #nearScreen = new IntersectionObserver((entries) => this.#drawNear(entries), { root: this.#scroller, rootMargin: "100% 0px" });

  constructor(actions) {
    this.#actions = actions;
    const scroller = this.#scroller;
    scroller.addEventListener("scroll", () => {
      if (!scroller.clientHeight) return;
      const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
      if (isAtEnd || scroller.scrollTop < this.#scrollTop) this.#follows = isAtEnd;
      this.#scrollTop = scroller.scrollTop;
    });
    // Opening an earlier message's reasoning or editor must not send the page to its end.
    const stay = ({ target }) => target.closest("article:not(:last-child) :is(summary, button)") && (this.#follows = false);
    this.#list.addEventListener("click", stay, { capture: true });
    let wasHidden = false;
    const resizes = new ResizeObserver(() => {
      const isHidden = !scroller.clientHeight;
      if (!isHidden && this.#follows) scroller.scrollTop = scroller.scrollHeight;
      else if (!isHidden && wasHidden) scroller.scrollTop = this.#scrollTop;
      wasHidden = isHidden;
    });
    resizes.observe(scroller);
    resizes.observe(this.#list);
  }

  /** `running` is the conversation's `RunningAnswer`, if it has one. */
  show(conversation, running, showsProbabilities) {
    const path = conversation.path;
    const edit = conversation.draft.edit;
    this.#stateOf = (message) => ({
      versions: conversation.versionsOf(message),
      isLast: message === path.at(-1),
      isBusy: Boolean(running) || conversation.isAnsweredElsewhere,
      running: running?.message === message ? running : null,
      edit: edit?.messageId === message.id ? edit : null,
      showsProbabilities,
    });
    const before = this.#views;
    this.#views = new Map(path.map((message) => [message, before.get(message) ?? new MessageView(message, this.#actions)]));
    arrangeChildren(this.#list, [...this.#views.values()].map((view) => view.node));
    this.#nearScreen.disconnect();
    [...this.#views.values()].forEach((view, index) => {
      if (view.isDrawn || index >= path.length - DRAWN_AT_ONCE) return this.#draw(view);
      view.sketch();
      this.#nearScreen.observe(view.node);
    });
    $("#welcome").hidden = path.length > 0;
  }

  /** Draws a message that is being streamed, in a coming frame. */
  drawSoon(message) {
    const isScheduled = this.#streamed !== null;
    this.#streamed = message;
    if (isScheduled) return;
    const draw = () => {
      const startedAt = performance.now();
      if (startedAt < this.#nextDrawAt) return void requestAnimationFrame(draw);
      const view = this.#views.get(this.#streamed);
      this.#streamed = null;
      if (view) this.#draw(view);
      this.#nextDrawAt = startedAt + (performance.now() - startedAt) / DRAWING_SHARE;
    };
    requestAnimationFrame(draw);
  }

  follow() {
    this.#follows = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#scrollTop = this.#scroller.scrollTop;
  }

  /** Brings a message to the top of the screen. */
  reveal(message) {
    const view = this.#views.get(message);
    if (!view) return;
    this.#follows = false;
    this.#draw(view);
    view.node.scrollIntoView({ block: "start" });
  }

  /** Focuses one of a message's controls. */
  focus(message, name) {
    const view = this.#views.get(message);
    if (!view) return this.#scroller.focus();
    this.#draw(view);
    view.focus(name);
  }

  #draw(view) {
    view.draw(this.#stateOf(view.message));
  }

  #drawNear(entries) {
    const near = new Set(entries.filter((entry) => entry.isIntersecting).map((entry) => entry.target));
    for (const view of this.#views.values()) if (near.has(view.node) && !view.isDrawn) this.#draw(view);
  }
}
