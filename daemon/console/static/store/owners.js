// The owner is the name that a user's conversations are filed under. It never holds a key: see session.py for the digest.

import { randomId, stored } from "./local.js";

export const NO_KEY_OWNER = "";

/** The value under this key in the table of names, which becomes `first` if there is none yet. */
const remembered = async (database, key, first) => (await database.getOrAdd("names", { key, value: first })).value;

/** This browser's salt for the digests of keys. It lies beside the conversations, with a copy for when those cannot be opened. */
export async function saltOf(database) {
  const copy = stored("localStorage", "salt");
  const salt = await remembered(database, ["salt"], copy.get() ?? randomId());
  copy.set(salt);
  return salt;
}

/** `session` is the reply of console/session. A tenant with a name keeps the owner of its first key, so its key can be rotated. */
export async function ownerOf(database, session) {
  if (!session.key_digest) return NO_KEY_OWNER;
  return session.name ? remembered(database, ["tenant", session.name], session.key_digest) : session.key_digest;
}
