// One answer on its way: fitted to the context, waiting in the queue, and then streamed into its message.

import { fetchJson, stream } from "../api/client.js";
import { fitToContext } from "../api/context.js";
import { sleep } from "../render/dom.js";
import { count, percent } from "../render/numbers.js";
import { randomId } from "../store/local.js";
import { partsOf, plainText } from "../store/parts.js";

const QUEUE_POLL_SECONDS = 0.5;
const TOP_LOGPROBS = 5;

const keptOf = ({ id, bytes, logprob }) => ({ id, bytes: bytes ?? [], logprob });
export const isEmpty = (message) => !message.parts.length && !message.reasoning;

function inPlainWords(error, isContinued) {
  if (!error.isContextFull) return error.message;
  const { n_prompt_tokens: tokens, n_ctx: limit } = error.details;
  if (isContinued) return `This answer and its question fill the model's context of ${count(limit)} tokens. Send a new message to go on.`;
  const size = `With the system message it comes to ${count(tokens)} tokens, and the model's context holds ${count(limit)}`;
  return `This message is too long. ${size}. Edit it to make it shorter.`;
}

export class RunningAnswer {
  /** What the user is waiting for, in words. Empty once text is coming. */
  status = "";

  #aborter = new AbortController();
  #isWaiting = true;
  #onChange;

  /** `message` is the answer, which is last on the conversation's path. If it has text already, that is continued. */
  constructor(conversation, message, onChange) {
    this.conversation = conversation;
    this.message = message;
    this.#onChange = onChange;
  }

  stop() {
    this.#aborter.abort();
  }

  /**
   * Resolves when the answer has ended, to null or to {text, status} of what went wrong. `prepare` takes an abort signal, and
   * resolves to {system, fields, showsProbabilities, limitTokens}.
   */
  async run(key, prepare) {
    const { conversation, message } = this;
    const history = conversation.path.filter((earlier) => !isEmpty(earlier));
    const isContinued = !isEmpty(message);
    const signal = this.#aborter.signal;
    // It is stored as unfinished, which is then true if the page closes.
    conversation.change(message, { ending: "unfinished" });
    let failure = null;
    try {
      if (!isContinued && history.at(-1)?.role !== "user") throw new Error("There is no question before this answer. Write a new message.");
      const request = { history, editedAt: conversation.summary.editedAt, key, signal, ...(await prepare(signal)) };
      // Probabilities cover all of an answer, or none of it.
      const hasLogprobs = isContinued ? message.logprobs : request.showsProbabilities;
      if (hasLogprobs) Object.assign(request.fields, { logprobs: true, top_logprobs: TOP_LOGPROBS });
      await this.#generate(request).catch((error) => {
        // A model's context is only an estimate until it has loaded.
        if (!error.isContextFull || error.details.n_ctx === request.limitTokens) throw error;
        return this.#generate({ ...request, limitTokens: error.details.n_ctx });
      });
    } catch (error) {
      message.ending = signal.aborted ? "stopped" : "broken";
      if (!signal.aborted) failure = { text: inPlainWords(error, isContinued), status: error.status };
    }
    this.#isWaiting = false;
    const hasNothing = isEmpty(message) && ["stopped", "broken"].includes(message.ending);
    if (hasNothing) conversation.erase(message);
    else conversation.change(message);
    return failure;
  }

  async #generate(request) {
    const { key, signal, fields, limitTokens } = request;
    const { messages, leftOut } = await fitToContext(request);
    Object.assign(this.message, { model: fields.model, context: { limitTokens, leftOut } });
    const requestId = randomId();
    const body = { ...fields, messages, return_progress: true, stream_options: { include_usage: true } };
    this.#watchQueue(key, requestId);
    for await (const event of stream("v1/chat/completions", { key, body, signal, requestId })) {
      this.#addEvent(event);
      this.conversation.saveMessage(this.message);
      this.#onChange();
    }
  }

  /** Adds one chunk of a chat completion to the message. */
  #addEvent({ choices = [], timings, prompt_progress: progress }) {
    const message = this.message;
    if (timings) message.timings = timings;
    if (progress) this.#setStatus(progress.processed < progress.total ? `Reading the conversation: ${percent(progress.processed / progress.total)}` : "");
    for (const { delta, logprobs, finish_reason: finishReason } of choices) {
      if (delta.content) message.parts = partsOf(plainText(message.parts) + delta.content);
      if (delta.reasoning_content) message.reasoning = (message.reasoning ?? "") + delta.reasoning_content;
      for (const entry of logprobs?.content ?? []) (message.logprobs ??= []).push({ ...keptOf(entry), top_logprobs: entry.top_logprobs.map(keptOf) });
      if (finishReason) message.ending = finishReason === "length" ? "length" : undefined;
      if (delta.content || delta.reasoning_content || logprobs?.content?.length) {
        this.#isWaiting = false;
        this.status = "";
      }
    }
  }

  /** Until text comes, asks the daemon where the call stands. */
  async #watchQueue(key, requestId) {
    let wasQueued = false;
    while ((await sleep(QUEUE_POLL_SECONDS), this.#isWaiting)) {
      const reply = await fetchJson(`console/queue?id=${requestId}`, { key }).catch(() => null);
      if (!this.#isWaiting) return;
      this.conversation.saveMessage(this.message); // which tells other tabs that it is still being answered
      const what = { model: "the model to load", slot: "a free slot" }[reply?.waits_for];
      if (what) this.#setStatus(`Waiting for ${what}. You are number ${count(reply.place)} in the queue.`);
      else if (wasQueued || !this.status) this.#setStatus("Waiting for the first word.");
      wasQueued = Boolean(what);
    }
  }

  #setStatus(status) {
    this.status = status;
    this.#onChange();
  }
}
