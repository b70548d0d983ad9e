// Takes over what an earlier release kept in the browser: its settings, and the one conversation of a tab.

import { randomId, stored } from "./local.js";
import { partsOf } from "./parts.js";
import { addConversations } from "./transfer.js";

const ENDINGS = { Stopped: "stopped", "Broken off": "broken", "Reached the length limit": "length" };

/** Version 1 was one entry, {values, order}, whose order listed only the samplers that were on. */
export function migrateSettings(settings) {
  const entry = stored("localStorage", "settings", 1);
  const old = entry.get();
  if (!old) return;
  const values = Object.entries(old.values ?? {}).filter(([, value]) => value);
  if (Array.isArray(old.order)) values.push(["order", old.order.map((name) => ({ name, isOn: true }))]);
  const results = values.map(([name, value]) => settings.save(name, value));
  if (results.every(Boolean)) entry.set(undefined);
}

/** Moves the tab's conversation into the library. Resolves to its id, or to null if there was none. */
export async function migrateTabConversation(library) {
  const entry = stored("sessionStorage", "chat", 1);
  const turns = entry.get();
  if (!Array.isArray(turns) || !turns.length) return null;
  const messages = turns.map((turn, index) => ({
    id: String(index),
    parentId: index ? String(index - 1) : null,
    role: turn.role,
    parts: partsOf(turn.content),
    reasoning: turn.reasoning || undefined,
    timings: turn.timings,
    ending: ENDINGS[turn.ending],
  }));
  // Where storage fails the old entry stays, and its id keeps the next visit from making a second copy.
  const idEntry = stored("sessionStorage", "migrated-chat");
  const id = idEntry.get() ?? randomId();
  idEntry.set(id);
  await addConversations(library, [{ id, messages }]);
  if (!library.database.problem) for (const done of [entry, idEntry]) done.set(undefined);
  return id;
}
