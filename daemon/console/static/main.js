// The console's entry point: it switches between the views, watches the daemon's health, and keeps the theme.

import { fetchJson, askForKey } from "./api.js";
import { startChat } from "./chat.js";
import { $, sleep, stored } from "./dom.js";
import { startLive } from "./live.js";
import { startMemory } from "./memory.js";
import { startRope } from "./rope.js";

const HEALTH_SECONDS = 5;

// Each view starts when it is first shown, and may return what to do at every showing.
const views = { chat: startChat, live: startLive, rope: startRope, memory: startMemory };
const started = new Map();
let about = null; // the reply of console/about, once the daemon is ready

function showView() {
  const name = Object.hasOwn(views, location.hash.slice(1)) ? location.hash.slice(1) : "chat";
  for (const link of document.querySelectorAll("nav a")) {
    const isShown = link.hash === `#${name}`;
    $(link.hash).hidden = !isShown;
    link.ariaCurrent = isShown ? "page" : null;
    if (isShown) document.title = `${link.textContent} · Treadle`;
  }
  if (!about) return;
  if (!started.has(name)) started.set(name, views[name](about));
  started.get(name)?.();
}

function setStatus(text, state) {
  const status = $("#status");
  if (status.textContent !== text) status.textContent = status.title = text;
  status.dataset.state = state;
}

/** Waits for the daemon to be ready, and from then on polls its health. */
async function watchHealth() {
  for (let mayAsk = true; ; await sleep(about ? HEALTH_SECONDS : 1)) {
    if (about && document.hidden) continue;
    try {
      if (about) await fetchJson("health", { mayAsk: false });
      else {
        about = await fetchJson("console/about", { mayAsk });
        $("main").inert = false;
        showView();
      }
      setStatus(about.model, "ready");
      $("#unlock").hidden = true;
    } catch (error) {
      setStatus(error.message, error.status === 503 ? "waiting" : "failed");
      $("#unlock").hidden = !error.needsKey;
      mayAsk &&= !error.needsKey;
    }
  }
}

const theme = stored("localStorage", "theme");
const root = document.documentElement;
root.dataset.theme = theme.get() ?? "";
$("#theme").addEventListener("click", () => {
  // Switching back to the system's choice follows the system again.
  const other = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
  theme.set((root.dataset.theme = root.dataset.theme === other ? "" : other));
});
$("#unlock").addEventListener("click", () => askForKey($("#status").textContent));
$("main").inert = true;
addEventListener("hashchange", showView);
showView();
watchHealth();
