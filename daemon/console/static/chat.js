// The chat view: the conversation, the message box, and the streaming of answers.

import { stream } from "./api.js";
import { $, count, stored } from "./dom.js";
import { Message } from "./message.js";
import { startSettings } from "./settings.js";

const FOLLOW_PIXELS = 80; // someone who has scrolled up further than this is reading, and is left there

/** `about` is the reply of console/about. */
export function startChat(about) {
  const [input, scroller, send] = [$("#message"), $("#scroller"), $("#send")];
  const saved = stored("sessionStorage", "chat");
  const readSettings = startSettings(about);
  const hasKeyboard = matchMedia("(pointer: fine)").matches;
  let messages = [];
  let running = null; // the AbortController of the answer that is streaming

  function show(shown) {
    messages = shown;
    $("#messages").replaceChildren(...messages.map((message) => message.node));
    $("#welcome").hidden = messages.length > 0;
    scroller.scrollTop = scroller.scrollHeight;
  }

  /** Stores the conversation for a reload, and shows how much of the context it uses. */
  function saveChat() {
    saved.set(messages.map((message) => message.data));
    const last = messages.at(-1)?.data.timings;
    const used = last && last.prompt_n + last.cache_n + last.predicted_n;
    $("#context").textContent = used ? `${count(used)} / ${count(about.request_tokens)}` : "";
  }

  /** Makes a change, and scrolls to the end if the user was there already. */
  function keepingScroll(change) {
    const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
    change();
    if (follows) scroller.scrollTop = scroller.scrollHeight;
  }

  function setInput(text) {
    input.value = text;
    fitInput();
  }

  function fitInput() {
    input.style.height = "auto";
    input.style.height = `${input.scrollHeight}px`;
  }

  /** Streams an answer to `history`. If none comes, the conversation is left as it was, and the result is false. */
  async function answer(history, { system, ...fields }) {
    const before = messages;
    const reply = new Message({ role: "assistant", content: "" });
    const turns = history.map(({ data: { role, content } }) => ({ role, content }));
    const body = { ...fields, messages: system ? [{ role: "system", content: system }, ...turns] : turns };
    let isDrawScheduled = false;
    const draw = () => ((isDrawScheduled = false), keepingScroll(() => reply.draw()));
    running = new AbortController();
    send.textContent = "Stop";
    reply.node.ariaBusy = true;
    $("#chat-error").textContent = "";
    show([...history, reply]);
    let hasFailed = false;
    try {
      for await (const event of stream("v1/chat/completions", { ...body, stream_options: { include_usage: true } }, running.signal)) {
        reply.addEvent(event);
        if (!isDrawScheduled) requestAnimationFrame(draw);
        isDrawScheduled = true;
      }
    } catch (error) {
      hasFailed = true;
      reply.data.ending = error.name === "AbortError" ? "Stopped" : "Broken off";
      if (error.name !== "AbortError") $("#chat-error").textContent = error.message;
    }
    running = null;
    send.textContent = "Send";
    reply.node.ariaBusy = null;
    if (!messages.includes(reply)) return true; // a new chat has begun
    const isEmptyFailure = hasFailed && !reply.data.content && !reply.data.reasoning;
    if (isEmptyFailure) show(before);
    else keepingScroll(() => reply.finish(regenerate));
    $("#announcer").textContent = reply.data.content;
    saveChat();
    return !isEmptyFailure;
  }

  function regenerate() {
    const fields = !running && readSettings();
    if (!fields) return;
    (hasKeyboard ? input : send).focus();
    answer(messages.slice(0, -1), fields);
  }

  async function submit() {
    const text = input.value;
    const fields = !running && text.trim() && readSettings();
    if (!fields) return;
    setInput("");
    const isAnswered = await answer([...messages, new Message({ role: "user", content: text })], fields);
    if (!isAnswered) setInput([text, input.value].filter(Boolean).join("\n"));
  }

  $("#composer").addEventListener("submit", (event) => {
    event.preventDefault();
    running ? running.abort() : submit();
  });
  input.addEventListener("input", fitInput);
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    if (!hasKeyboard && !event.ctrlKey && !event.metaKey) return; // a phone has no Shift-Enter
    event.preventDefault();
    submit();
  });
  $("#talk").addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
  $("#new-chat").addEventListener("click", () => {
    running?.abort();
    $("#chat-error").textContent = "";
    show([]);
    saveChat();
    input.focus();
  });

  $("#welcome h2").textContent = about.model;
  const restored = (saved.get() ?? []).map((data) => new Message(data));
  for (const message of restored) if (message.data.role === "assistant") message.finish(regenerate);
  show(restored);
  saveChat();
  if (hasKeyboard && document.activeElement === document.body) input.focus();
}
