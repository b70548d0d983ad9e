// Export and import of conversations, as JSON. docs/console.md describes the format.

import { titleFrom } from "./conversation.js";
import { attachmentsOf, isText, isValidPart, partsOf, plainText } from "./parts.js";
import { readText } from "./text-file.js";

const FORMAT = "treadle-conversations";
const VERSION = 1;
const MAX_FILE_BYTES = 256 * 2 ** 20;

const isTime = (value) => Number.isFinite(value) && Math.abs(value) < 8e15;
const listOf = (isItem) => (value) => Array.isArray(value) && value.every(isItem);
const hasNumbers = (...names) => (value) => names.every((name) => Number.isFinite(value?.[name]));
const isCandidate = (value) => hasNumbers("logprob")(value) && listOf(Number.isInteger)(value.bytes);

// The optional fields, each with the test of a sound value. Export and import both keep exactly those that pass.
const SUMMARY_FIELDS = { title: isText, isNamed: (value) => value === true, model: isText, updatedAt: isTime };
const MESSAGE_FIELDS = {
  createdAt: isTime,
  reasoning: isText,
  model: isText,
  ending: isText,
  timings: hasNumbers("prompt_n", "cache_n", "predicted_n"),
  context: hasNumbers("limitTokens", "leftOut"),
  logprobs: listOf((entry) => isCandidate(entry) && listOf(isCandidate)(entry.top_logprobs)),
};

const soundFields = (source, tests) =>
  Object.fromEntries(Object.entries(tests).filter(([name, isSound]) => isSound(source[name])).map(([name]) => [name, source[name]]));

function portableMessage(message) {
  const { id, parentId = null, role, parts } = message;
  return { id, parentId, role, parts, ...soundFields(message, MESSAGE_FIELDS) };
}

/** Resolves to {file, unreadCount}: these conversations with every version of every message, less those that cannot be read. */
export async function exportFile(library, summaries) {
  const lines = [];
  for (const summary of summaries) {
    const stored = await library.peek(summary.id);
    if (!stored) continue;
    const { path, tree, draft } = stored;
    const conversation = { id: summary.id, ...soundFields(summary, SUMMARY_FIELDS), leafId: path.at(-1)?.id ?? null };
    const json = JSON.stringify({ ...conversation, draft: partsOf(draft.text, draft.parts), messages: tree.map(portableMessage) });
    lines.push(`${lines.length ? "," : ""}\n${json}`);
  }
  const file = new Blob([`{"format": "${FORMAT}", "version": ${VERSION}, "conversations": [`, ...lines, "\n]}\n"], { type: "application/json" });
  return { file, unreadCount: summaries.length - lines.length };
}

/** A file that cannot be imported. Its message follows the file's name. */
export class ImportError extends Error {}

function checkConversation(conversation, index) {
  const fault = (cause) => new ImportError(`is damaged: conversation ${index + 1} ${cause}`);
  if (!isText(conversation?.id) || !Array.isArray(conversation.messages)) throw fault("has no id or no messages");
  if (!listOf(isValidPart)(conversation.draft ?? [])) throw fault("has a draft that cannot be read");
  const earlierIds = new Set([null]);
  for (const message of conversation.messages) {
    const isSound = isText(message?.id) && ["user", "assistant"].includes(message.role) && listOf(isValidPart)(message.parts);
    if (!isSound) throw fault("has a message that cannot be read");
    if (!Object.hasOwn(message, "parentId")) message.parentId = [...earlierIds].at(-1); // a plain list of turns
    if (earlierIds.has(message.id) || !earlierIds.has(message.parentId ?? null)) throw fault("has messages that are out of order");
    earlierIds.add(message.id);
  }
}

async function readConversations(file) {
  if (file.size > MAX_FILE_BYTES) throw new ImportError(`is larger than ${MAX_FILE_BYTES / 2 ** 20} MiB`);
  const text = (await readText(file)) ?? "";
  let content;
  try {
    content = JSON.parse(text);
  } catch {
    if (text.includes(FORMAT)) throw new ImportError("is damaged or cut short");
  }
  if (content?.format !== FORMAT) throw new ImportError("is not an export of this console");
  if (content.version !== VERSION) throw new ImportError("was exported by another release of Treadle, in a format that this one cannot read");
  if (!Array.isArray(content.conversations)) throw new ImportError("is damaged: it has no list of conversations");
  content.conversations.forEach(checkConversation);
  const firstWithId = new Map(content.conversations.toReversed().map((conversation) => [conversation.id, conversation]));
  const clashes = (conversation, first = firstWithId.get(conversation.id)) => first !== conversation && JSON.stringify(first) !== JSON.stringify(conversation);
  if (content.conversations.some((conversation) => clashes(conversation))) throw new ImportError("is damaged: two different conversations have the same id");
  return content.conversations;
}

/** The records that a conversation adds to the library. What the library has already stays as it is. */
async function missingRecords(library, imported) {
  const key = [library.owner, imported.id];
  const known = library.summary(imported.id) && (await library.peek(imported.id));
  const entries = imported.messages.flatMap((message, index) => {
    const existing = known?.message(message.id);
    if (existing && !existing.deletedAt) return [];
    const record = { key: [...key, message.id], createdAt: index, ...portableMessage(message) };
    return { table: "messages", record: existing ? { ...record, parentId: existing.parentId } : record };
  });
  if (known && !known.summary.deletedAt && known.summary.title) return entries;

  const draftParts = imported.draft ?? [];
  const draft = { key, text: plainText(draftParts), parts: attachmentsOf(draftParts) };
  const leafId = isText(imported.leafId) ? imported.leafId : null;
  const summary = { key, id: imported.id, leafId, updatedAt: Date.now(), ...soundFields(imported, SUMMARY_FIELDS) };
  const openings = [...imported.messages.filter((message) => !message.parentId).map((message) => message.parts), draftParts];
  const automaticTitles = openings.map(titleFrom);
  if (summary.title && !automaticTitles.includes(summary.title)) summary.isNamed = true;
  summary.title ||= automaticTitles[0] || "Untitled";
  return [...entries, { table: "drafts", record: draft }, { table: "conversations", record: summary }];
}

/** Adds conversations in the export's form. Resolves to how many of them brought anything new. */
export async function addConversations(library, conversations) {
  const entries = [];
  let addedCount = 0;
  for (const conversation of new Map(conversations.map((conversation) => [conversation.id, conversation])).values()) {
    const missing = await missingRecords(library, conversation);
    for (const entry of missing) entries.push(entry);
    if (missing.length) addedCount++;
  }
  for (const { table, record } of entries) library.database.put(table, record);
  await library.mergeRecords(entries);
  await library.database.flush();
  return addedCount;
}

/** Imports all of a file or, with an `ImportError`, none of it. Resolves to {addedCount, totalCount}. */
export async function importFile(library, file) {
  const conversations = await readConversations(file);
  return { addedCount: await addConversations(library, conversations), totalCount: conversations.length };
}
