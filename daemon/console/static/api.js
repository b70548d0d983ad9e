// Calls to the daemon. Paths are relative, so that the console works under a proxy's prefix.

import { $, stored } from "./dom.js";

const savedKey = stored("sessionStorage", "key");
let key = savedKey.get();
let asking = null;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
    this.needsKey = status === 401 || status === 403;
  }
}

/** Whether a key was given. Calls that are refused together share one question. */
export function askForKey(cause) {
  const dialog = $("#key-dialog");
  asking ??= new Promise((resolve) => {
    $("#key-cause").textContent = cause;
    dialog.returnValue = "";
    dialog.onclose = () => {
      const given = dialog.returnValue === "use";
      if (given) savedKey.set((key = $("#key").value.trim()));
      $("#key").value = "";
      asking = null;
      resolve(given);
    };
    dialog.showModal();
  });
  return asking;
}

function unreachable(error) {
  throw error.name === "AbortError" ? error : new Refusal(0, "The daemon cannot be reached.");
}

async function send(path, { body, signal, mayAsk = true } = {}) {
  for (;;) {
    const sentKey = key;
    const headers = { ...(body && { "Content-Type": "application/json" }), ...(key && { Authorization: `Bearer ${key}` }) };
    const request = { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers, signal, cache: "no-store" };
    const response = await fetch(path, request).catch(unreachable);
    if (response.ok) return response;
    const reply = await response.json().catch(() => null);
    const refusal = new Refusal(response.status, reply?.error?.message ?? `The daemon answered ${response.status}.`);
    if (!refusal.needsKey || (key === sentKey && !(mayAsk && (await askForKey(refusal.message))))) throw refusal;
  }
}

export const ask = async (path, options) => (await send(path, options)).json().catch(unreachable);

/** The events of a stream, up to its end marker. */
export async function* stream(path, body, signal) {
  const response = await send(path, { body: { ...body, stream: true }, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) throw new Refusal(0, "The daemon broke off the answer.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: [DONE]")) return;
      if (!line.startsWith("data: ")) continue;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Refusal(event.error.code, event.error.message);
      yield event;
    }
  }
}
