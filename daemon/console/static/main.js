// The console's entry point: it starts the views and switches between them, watches the daemon, and keeps the theme.

import { fetchJson } from "./api/client.js";
import { ModelList } from "./api/models.js";
import { Session } from "./api/session.js";
import { ChatView } from "./chat/view.js";
import { $, setText, sleep } from "./render/dom.js";
import { Database } from "./store/database.js";
import { eraseDeleted } from "./store/library.js";
import { stored } from "./store/local.js";
import { KeyDialog } from "./views/key-dialog.js";
import { LiveView } from "./views/live.js";
import { memoryView } from "./views/memory.js";
import { ModelsView } from "./views/models.js";
import { ropeView } from "./views/rope.js";
import { UsageView } from "./views/usage.js";

const POLL_SECONDS = 5;
const STORAGE_PROBLEMS = {
  full: "This browser's storage is full, so new messages are not being saved. Export your conversations, and delete some to make room.",
  blocked: "This browser is not letting the console save conversations, so they may be lost when this tab closes. Export them to keep them.",
  newer: "A later release of Treadle stored the conversations in this browser. They are safe, but cannot be shown, and new ones are not being saved.",
};

function keepTheme() {
  const theme = stored("localStorage", "theme");
  const root = document.documentElement;
  root.dataset.theme = theme.get() ?? "";
  $("#theme").addEventListener("click", () => {
    // Switching back to the system's choice follows the system again.
    const other = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
    root.dataset.theme = root.dataset.theme === other ? "" : other;
    theme.set(root.dataset.theme);
  });
}

function warnOfStorage(database, chat) {
  const draw = () => {
    $("#storage-warning").hidden = !database.problem;
    setText($("#storage-warning p"), STORAGE_PROBLEMS[database.problem] ?? "");
  };
  database.addEventListener("problem", draw);
  $("#storage-warning button").addEventListener("click", () => chat.exportAll());
  draw();
}

/** Each view has `show`, which is called whenever it comes into sight, and again when the user's keys or rights change. */
function switchViews(views, session) {
  const showView = () => {
    const name = Object.hasOwn(views, location.hash.slice(1)) ? location.hash.slice(1) : "chat";
    for (const link of document.querySelectorAll("nav a")) {
      const isShown = link.hash === `#${name}`;
      $(link.hash).hidden = !isShown;
      link.ariaCurrent = isShown ? "page" : null;
      if (isShown) document.title = `${link.textContent} · Treadle`;
    }
    if (session.user) views[name].show();
  };
  addEventListener("hashchange", showView);
  session.addEventListener("change", showView);
  showView();
}

function setStatus(text, state) {
  setText($("#status"), text);
  $("#status").title = text;
  $("#status").dataset.state = state;
}

function keyLabel({ user, key, holdsKey }) {
  if (user.needs_key || !holdsKey) return "Enter key";
  return key ? user.name || "Your key" : "Admin key";
}

/** Keeps the session, the list of models and the header's status up to date. */
async function watchDaemon({ session, models, keyDialog }) {
  let isSessionStale = true;
  async function poll() {
    try {
      if (isSessionStale) await session.refresh();
      isSessionStale = session.user.needs_key; // The daemon's keys may change.
      await models.refresh();
      if (session.user.needs_key) return setStatus("A key is needed", "waiting");
      await fetchJson("health", { key: session.key });
      setStatus("Ready", "ready");
    } catch (error) {
      isSessionStale = true;
      setStatus(error.message, error.status === 503 ? "waiting" : "failed");
    }
  }

  let neededKey = false;
  session.addEventListener("change", () => {
    const { user, holdsKey } = session;
    $("#open-key").hidden = !user.has_keys && !holdsKey;
    setText($("#open-key"), keyLabel(session));
    if (user.needs_key && !neededKey) keyDialog.open();
    if (!user.needs_key && neededKey) $("#key-dialog").close();
    neededKey = user.needs_key;
    isSessionStale = false;
    poll();
  });
  $("#open-key").addEventListener("click", () => keyDialog.open());
  document.addEventListener("visibilitychange", () => document.hidden || poll());
  for (await poll(); ; ) {
    const isSettled = $("#status").dataset.state === "ready" || session.user?.needs_key;
    await sleep(isSettled ? POLL_SECONDS : 1);
    if (!document.hidden || !session.user) await poll();
  }
}

keepTheme();
const database = await Database.open();
await eraseDeleted(database);
const session = new Session(database);
const app = { database, session, models: new ModelList(session), keyDialog: new KeyDialog(session) };
const chat = new ChatView(app);
warnOfStorage(database, chat);
const reports = { live: new LiveView(app), usage: new UsageView(app), rope: ropeView(app), memory: memoryView(app) };
switchViews({ chat, models: new ModelsView(app), ...reports }, session);
watchDaemon(app);
