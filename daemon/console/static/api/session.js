// The user's keys, and what the daemon lets them do.
//
// There are two. The user's own key chats, and decides whose conversations are shown. An admin key, if that is another one, is
// sent only to the admin routes. A key is kept only once the daemon has accepted it, so a mistyped one displaces nothing.

import { NAMESPACE, stored } from "../store/local.js";
import { NO_KEY_OWNER, ownerOf, saltOf } from "../store/owners.js";
import { ApiError, fetchJson } from "./client.js";

const NEEDS_KEY = { needs_key: true, has_keys: true };
const signedOutAt = stored("localStorage", "signed-out-at");

/** One key, kept for this tab, or if the user asks for that, in this browser. */
class KeptKey {
  constructor(name) {
    this.inTab = stored("sessionStorage", name);
    this.inBrowser = stored("localStorage", name);
    this.keptAt = stored("sessionStorage", `${name}-kept-at`);
    if (signedOutAt.get() > (this.keptAt.get() ?? 0)) this.inTab.set(undefined); // This tab was away at the sign-out.
    this.value = this.inTab.get() ?? this.inBrowser.get() ?? "";
  }

  set(value, isRemembered = false) {
    this.value = value;
    this.inTab.set(value || undefined);
    this.keptAt.set(Date.now());
    this.inBrowser.set(isRemembered ? value : undefined);
  }
}

/** It sends "change" when a key, the owner or the rights have changed. */
export class Session extends EventTarget {
  user = null; // the reply of console/session for the user's own key
  admin = null; // the same for the key that goes to the admin routes
  owner = null; // of the conversations to show

  #database;
  #keys = { user: new KeptKey("key"), admin: new KeptKey("admin-key") };
  #channel = new BroadcastChannel(`${NAMESPACE}sign-out`);
  #latestRefresh = 0; // counts up, so that the result of an earlier one is dropped

  constructor(database) {
    super();
    this.#database = database;
    this.#channel.onmessage = () => this.#forgetKeys();
  }

  get key() {
    return this.#keys.user.value;
  }

  get adminKey() {
    return this.#keys.admin.value || this.key;
  }

  get holdsKey() {
    return Boolean(this.adminKey);
  }

  /** Asks the daemon about the keys again, as after its restart. */
  async refresh() {
    const refresh = ++this.#latestRefresh;
    const user = await this.#describe(this.key);
    const admin = this.#keys.admin.value ? await this.#describe(this.adminKey) : user;
    // When a key stops working, the conversations that are open stay open, so that nothing typed is lost.
    const owner = user.needs_key ? (this.owner ?? NO_KEY_OWNER) : await ownerOf(this.#database, user);
    if (refresh !== this.#latestRefresh) return;
    const hasChanged = JSON.stringify([user, admin, owner]) !== JSON.stringify([this.user, this.admin, this.owner]);
    Object.assign(this, { user, admin, owner });
    if (hasChanged) this.dispatchEvent(new Event("change"));
  }

  /** Takes a key as the user's own, or as the admin key. It throws, and changes nothing, unless the daemon accepts it as that. */
  async use(key, { isAdmin, isRemembered }) {
    const described = await this.#describe(key);
    if (described.needs_key) throw new Error("The server does not know that key.");
    if (isAdmin && !described.may_watch) throw new Error("That key works, but it is not an admin key.");
    const role = isAdmin && !this.user?.needs_key ? "admin" : "user";
    const owner = role === "user" ? await ownerOf(this.#database, described) : this.owner;
    if (role === "user" && key !== this.key) this.#keys.admin.set(""); // It may have been another person's.
    this.#keys[role].set(key, isRemembered);
    this.#latestRefresh++;
    Object.assign(this, { [role]: described, owner }, !this.#keys.admin.value && { admin: described });
    this.dispatchEvent(new Event("change"));
  }

  /** Forgets both keys, in every tab. */
  signOut() {
    signedOutAt.set(Date.now());
    this.#channel.postMessage(null);
    this.#forgetKeys();
  }

  #forgetKeys() {
    for (const key of Object.values(this.#keys)) key.set("");
    Object.assign(this, { user: NEEDS_KEY, admin: NEEDS_KEY, owner: NO_KEY_OWNER });
    this.dispatchEvent(new Event("change"));
    this.refresh().catch(() => {}); // The page's own polling reports a daemon that is away.
  }

  async #describe(key) {
    const body = key ? { key, salt: await saltOf(this.#database) } : undefined;
    try {
      return await fetchJson("console/session", { method: "POST", key, body });
    } catch (error) {
      if (error instanceof ApiError && error.status === 401) return NEEDS_KEY;
      throw error;
    }
  }
}
