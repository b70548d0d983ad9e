// Calls to the daemon. Paths are relative, so that the console works under a proxy's prefix.

// What to tell a person, where the daemon's own message is meant for a programmer.
const PLAIN_WORDS = {
  0: "The server cannot be reached. Check that it is running, and your connection.",
  401: "The server did not accept your key.",
  413: "This is more text than the server takes in one request.",
  502: "The server cannot be reached through its proxy.",
  504: "The server's proxy gave up waiting for it.",
};

const asSentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}${/[.!?]$/.test(text) ? "" : "."}`;

/** A call that failed. `status` is 0 if the daemon could not be reached. `details` is the `error` of its reply. */
export class ApiError extends Error {
  constructor(status, details = {}) {
    const cause = (typeof details.message === "string" && details.message) || `the server answered with error ${status}`;
    const message = status === 429 ? `The server cannot take this now: ${cause}. Try again in a moment` : cause;
    // A message that opens with a field's name keeps its spelling.
    super(PLAIN_WORDS[status] ?? (details.param ? message : asSentence(message)));
    this.status = status;
    this.details = details;
    this.isContextFull = details.type === "exceed_context_size_error";
  }
}

function throwUnreachable(error) {
  throw error.name === "AbortError" ? error : new ApiError(0);
}

async function send(path, { key, body, signal, requestId, method = body ? "POST" : "GET" }) {
  const headers = {
    ...(body && { "Content-Type": "application/json" }),
    ...(key && { Authorization: `Bearer ${key}` }),
    ...(requestId && { "X-Request-Id": requestId }),
  };
  const response = await fetch(path, { method, body: body && JSON.stringify(body), headers, signal, cache: "no-store" }).catch(throwUnreachable);
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new ApiError(response.status, reply?.error ?? {});
}

/** A route's JSON reply: to a POST if `options` has a body, or else to a GET. */
export const fetchJson = async (path, options = {}) => (await send(path, options)).json().catch(throwUnreachable);

/** The server-sent events of a streamed request, up to its end marker. */
export async function* stream(path, options) {
  const response = await send(path, { ...options, body: { ...options.body, stream: true } });
  const reader = response.body.getReader();
  const decoder = new TextDecoder();
  let partialLine = "";
  let hasEnded = false;
  for (;;) {
    const { value, done } = await reader.read().catch(throwUnreachable);
    if (done && hasEnded) return;
    if (done) throw new ApiError(0);
    const lines = (partialLine + decoder.decode(value, { stream: true })).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      hasEnded ||= line.startsWith("data: [DONE]");
      if (hasEnded) break;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error.code, event.error);
      yield event;
    }
  }
}

export const withModel = (path, model) => (model ? `${path}?model=${encodeURIComponent(model)}` : path);
