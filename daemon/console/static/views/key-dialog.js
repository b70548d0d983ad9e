// The dialog in which a key is entered, changed or forgotten, and the card that stands in for a view that needs an admin key.

import { $, button, el, setText } from "../render/dom.js";

export class KeyDialog {
  #session;
  #dialog = $("#key-dialog");
  #isForAdmin = false;

  constructor(session) {
    this.#session = session;
    $("form", this.#dialog).addEventListener("submit", (event) => {
      event.preventDefault();
      this.#submit();
    });
    $("#cancel-key").addEventListener("click", () => this.#dialog.close());
    $("#sign-out").addEventListener("click", () => {
      this.#dialog.close();
      session.signOut();
    });
    this.#dialog.addEventListener("close", () => this.#dialog.open || ($("#key").value = ""));
  }

  open({ isForAdmin = false } = {}) {
    const session = this.#session;
    this.#isForAdmin = isForAdmin;
    setText($("#key-title"), isForAdmin ? "Admin key" : "Your key");
    setText($("#key-cause"), this.#explanation());
    setText($("#key-error"), "");
    $("#sign-out").hidden = !session.holdsKey;
    if (this.#dialog.open) return;
    $("#remember-key").checked = false; // The next key may be another person's.
    this.#dialog.showModal();
  }

  #explanation() {
    const { user, key } = this.#session;
    if (this.#isForAdmin) return "This page needs an admin key. Your conversations stay under the key that you chat with.";
    if (user.needs_key) return key ? "The server no longer accepts your key. Enter a new one." : "This server needs a key. Ask whoever runs it for yours.";
    if (!key) return "You can chat here without a key. If you enter one, you will see that key's conversations.";
    return `You are signed in${user.name ? ` as ${user.name}` : ""}. Another key has its own conversations.`;
  }

  async #submit() {
    const key = $("#key").value.trim();
    setText($("#key-error"), "");
    try {
      if (!/^[ -~]+$/.test(key)) throw new Error("A key has only plain letters, digits and punctuation. Check what you pasted.");
      await this.#session.use(key, { isAdmin: this.#isForAdmin, isRemembered: $("#remember-key").checked });
      this.#dialog.close();
    } catch (error) {
      setText($("#key-error"), `${error.message}${this.#session.key && !this.#session.user.needs_key ? " Your own key is still in use." : ""}`);
      $("#key").select();
    }
  }

  /** A card that says why the user may not do `what`, with the way to be allowed. */
  refusal(what) {
    const { admin } = this.#session;
    if (!admin.has_keys) return el("div", { class: "card refusal" }, el("p", {}, `${what} needs an admin key, and this server has none. Start it with `, el("code", {}, "--admin-key"), "."));
    const enter = button("Enter an admin key", () => this.open({ isForAdmin: true }), { class: "primary" });
    return el("div", { class: "card refusal" }, el("p", {}, `${what} needs an admin key.`), enter);
  }

  /** Shows a view's content, or a refusal in its place if the user is no admin. Returns whether the user is one. */
  guard(section) {
    const isAllowed = Boolean(this.#session.admin.may_watch);
    $(".refusal", section)?.remove();
    section.classList.toggle("refused", !isAllowed);
    if (!isAllowed) section.append(this.refusal("This page"));
    return isAllowed;
  }
}
