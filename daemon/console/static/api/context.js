// Turns a conversation into a chat request's messages, leaving out the oldest turns when the model's context is full.

import { requestContent } from "../store/parts.js";
import { fetchJson } from "./client.js";

const ANSWER_SHARE = 1 / 4; // of the context is kept free for the answer, unless max_tokens asks for less
const MAX_ANSWER_ROOM_TOKENS = 8192;
// Leaving turns out costs the prefix cache, so enough go at once that the next few turns need not do it again.
const SHARE_AFTER_CUT = 3 / 4;

/** The API's messages. Deleting a message can leave two of one role together, which many templates refuse, so those are joined. */
function requestMessages(system, history) {
  const turns = [];
  for (const message of history) {
    if (turns.at(-1)?.role === message.role) turns.at(-1).parts.push(...message.parts);
    else turns.push({ role: message.role, parts: [...message.parts] });
  }
  const messages = turns.map(({ role, parts }) => ({ role, content: requestContent(parts) }));
  const continued = history.at(-1);
  if (continued.role === "assistant" && continued.reasoning) messages.at(-1).reasoning_content = continued.reasoning;
  return system ? [{ role: "system", content: system }, ...messages] : messages;
}

/**
 * Resolves to {messages, leftOut}, where `leftOut` counts the oldest messages of `history` that are not sent. The system message
 * and the last question always are, even if they do not fit: the daemon then says by how much.
 */
export async function fitToContext({ history, editedAt = 0, system, fields, limitTokens, key, signal }) {
  const answerTokens = Math.min(fields.max_tokens ?? Infinity, ANSWER_SHARE * limitTokens, MAX_ANSWER_ROOM_TOKENS);
  const roomTokens = limitTokens - answerTokens;
  // With guidance the same turns also follow the negative prompt, so the longer of the two counts.
  const longerSystem = (fields.negative_prompt?.length ?? 0) > (system?.length ?? 0) ? fields.negative_prompt : system;

  async function tokensFrom(start) {
    const body = { model: fields.model, messages: requestMessages(longerSystem, history.slice(start)) };
    try {
      return (await fetchJson("v1/chat/completions/input_tokens", { key, body, signal })).input_tokens;
    } catch (error) {
      if (error.status === 413 || error.isContextFull) return Infinity;
      throw error;
    }
  }

  // What an earlier answer left out stays out, unless a message has been edited or deleted since.
  const earlier = history.findLast((message) => message.context && message.createdAt >= editedAt)?.context;
  const allStarts = [...history.keys()].filter((index) => index === 0 || history[index].role === "user");
  const earlierStart = earlier?.limitTokens === limitTokens ? earlier.leftOut : 0;
  const starts = allStarts.filter((start) => start >= Math.min(earlierStart, allStarts.at(-1)));

  let [low, high] = [0, starts.length - 1];
  if (high > 0 && (await tokensFrom(starts[0])) > roomTokens) {
    for (low = 1; low < high; ) {
      const middle = (low + high) >> 1;
      if ((await tokensFrom(starts[middle])) > SHARE_AFTER_CUT * roomTokens) low = middle + 1;
      else high = middle;
    }
  }
  return { messages: requestMessages(system, history.slice(starts[low])), leftOut: starts[low] };
}
