// Calls to the daemon. Paths are relative, so that the console works under a proxy's prefix.

import { $, stored } from "./dom.js";

const savedKey = stored("sessionStorage", "key");
let key = savedKey.get();
let pendingKeyPrompt = null;

/** A call that failed. Its status is 0 if the daemon could not be reached. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
    this.needsKey = status === 401 || status === 403;
  }
}

/** Asks the user for an API key, and resolves to whether one was given. Calls that are refused together share one question. */
export function askForKey(cause) {
  const dialog = $("#key-dialog");
  pendingKeyPrompt ??= new Promise((resolve) => {
    $("#key-cause").textContent = cause;
    dialog.returnValue = "";
    dialog.onclose = () => {
      const given = dialog.returnValue === "use";
      if (given) savedKey.set((key = $("#key").value.trim()));
      $("#key").value = "";
      pendingKeyPrompt = null;
      resolve(given);
    };
    dialog.showModal();
  });
  return pendingKeyPrompt;
}

function throwUnreachable(error) {
  throw error.name === "AbortError" ? error : new ApiError(0, "The daemon cannot be reached.");
}

/** Sends a request. If it needs a key and `mayAsk` is set, asks for one and tries again. */
async function send(path, { body, signal, mayAsk = true } = {}) {
  for (;;) {
    const sentKey = key;
    const headers = { ...(body && { "Content-Type": "application/json" }), ...(key && { Authorization: `Bearer ${key}` }) };
    const request = { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers, signal, cache: "no-store" };
    const response = await fetch(path, request).catch(throwUnreachable);
    if (response.ok) return response;
    const reply = await response.json().catch(() => null);
    const failure = new ApiError(response.status, reply?.error?.message ?? `The daemon answered ${response.status}.`);
    if (!failure.needsKey || (key === sentKey && !(mayAsk && (await askForKey(failure.message))))) throw failure;
  }
}

/** A route's JSON reply: to a POST if `options` has a body, or else to a GET. */
export const fetchJson = async (path, options) => (await send(path, options)).json().catch(throwUnreachable);

/** The server-sent events of a streamed request, up to its end marker. */
export async function* stream(path, body, signal) {
  const response = await send(path, { body: { ...body, stream: true }, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (;;) {
    const { value, done } = await reader.read().catch(throwUnreachable);
    if (done) throw new ApiError(0, "The daemon broke off the answer.");
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: [DONE]")) return;
      if (!line.startsWith("data: ")) continue;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new ApiError(event.error.code, event.error.message);
      yield event;
    }
  }
}
