// The Chat view. It joins the list, the transcript, the message box and the settings, and carries out what the user does.

import { $, setText } from "../render/dom.js";
import { fillModelPicker } from "../render/model-picker.js";
import { announce, closeNotices, notify } from "../render/notices.js";
import { count } from "../render/numbers.js";
import { OTHER_TAB_SILENCE_MS } from "../store/conversation.js";
import { Library } from "../store/library.js";
import { stored } from "../store/local.js";
import { migrateTabConversation } from "../store/migration.js";
import { NO_KEY_OWNER } from "../store/owners.js";
import { attachmentsOf, partsOf, plainText } from "../store/parts.js";
import { RunningAnswer } from "./answer.js";
import { Composer } from "./composer.js";
import { SettingsPanel } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { Transcript } from "./transcript.js";

export class ChatView {
  #app;
  #owner = null;
  #library = null;
  #conversation = null;
  #running = new Map(); // of `RunningAnswer`, by conversation. An answer goes on while another conversation is open.
  #errors = new WeakMap(); // why each conversation's last answer failed
  #latestOpening = 0; // counts up, so that the result of an earlier one is dropped
  #neededFirstKey = false; // the daemon wants a key, and this page has had none
  #otherTabTimer = null;
  #drawnEdit = undefined; // what this tab's editor holds
  #describedModel = "";
  #lastModel = stored("localStorage", "model");
  #openInTab = stored("sessionStorage", "open-conversation");

  #settings = new SettingsPanel(() => this.#showPanel("settings"));
  #composer = new Composer({
    onSend: (parts) => this.#send(parts),
    onStop: () => this.#stop(),
    takesImages: () => this.#modelOf(this.#conversation)?.architecture?.input_modalities.includes("image"),
  });
  #sidebar = new Sidebar({ open: (id, messageId) => this.#openFromList(id, messageId), remove: (summary) => this.#removeConversation(summary) });
  #transcript = new Transcript({
    showVersion: (version, control) => this.#showVersion(version, control),
    answer: (question) => this.#answerAfter(question.id),
    regenerate: (answer) => this.#answerAfter(answer.parentId),
    resume: (answer) => this.#mayAnswer() && this.#run(answer),
    remove: (message) => this.#removeMessage(message),
    setEdit: (message, text) => this.#setEdit(message, text),
    saveEdit: (message, text, asksAgain) => this.#saveEdit(message, text, asksAgain),
  });

  /** `app` has the page's database, session, models and keyDialog. */
  constructor(app) {
    this.#app = app;
    app.session.addEventListener("change", () => this.#followOwner());
    app.models.addEventListener("change", () => this.#drawModel());
    $("#new-chat").addEventListener("click", () => this.#startNew());
    $("#model").addEventListener("change", ({ target }) => {
      this.#lastModel.set(target.value);
      this.#conversation.update({ model: target.value });
      this.#drawModel();
    });
    for (const panel of ["sidebar", "settings"]) {
      $(`#open-${panel}`).addEventListener("click", () => this.#showPanel(panel));
      $(`#close-${panel}`).addEventListener("click", () => this.#showPanel(null));
      $(`#${panel}`).addEventListener("keydown", (event) => event.key === "Escape" && this.#showPanel(null));
    }
    // While an answer is running, Escape stops it and does nothing else.
    const stopOnEscape = (event) => {
      if (event.key !== "Escape" || event.isComposing || !this.#stop()) return;
      event.preventDefault();
      event.stopPropagation();
    };
    addEventListener("keydown", stopOnEscape, { capture: true });
  }

  show() {
    if (this.#conversation) this.#draw();
  }

  exportAll() {
    if (this.#library) this.#sidebar.exportAll();
  }

  // Conversations.

  /** Shows the conversations of whoever's key is in use, and nobody else's. */
  async #followOwner() {
    const { database, session } = this.#app;
    const { owner } = session;
    const typedBeforeKey = this.#neededFirstKey && !this.#conversation?.path.length && this.#conversation;
    this.#neededFirstKey = session.user.needs_key && owner === NO_KEY_OWNER;
    if (owner !== this.#owner) {
      this.#owner = owner;
      $("#chat").inert = true;
      for (const running of this.#running.values()) running.stop();
      closeNotices();
      announce("");
      this.#settings.setOwner(owner);
      const library = await Library.open(database, owner);
      if (owner !== this.#owner) return library.close();
      const earlierLibrary = this.#library;
      earlierLibrary?.close();
      this.#library = library;
      this.#sidebar.setLibrary(library);
      library.addEventListener("remote", ({ detail: ids }) => ids.has(this.#conversation.id) && this.#followOtherTab());
      // A reload returns to the tab's own conversation, even an empty one. A new tab opens the latest.
      const inTab = this.#openInTab.get();
      await this.#open(inTab?.owner === owner ? inTab.id : library.list[0]?.id);
      if (typedBeforeKey?.summary?.title) await this.#takeDraft(typedBeforeKey, earlierLibrary);
      $("#chat").inert = false;
      if (document.activeElement === document.body) this.#composer.focus();
    }
    const migratedId = !session.user.needs_key && this.#library?.owner === owner && (await migrateTabConversation(this.#library));
    if (migratedId) await this.#open(migratedId);
  }

  /** Moves what somebody typed before they entered their key into a new conversation of their own. */
  async #takeDraft({ draft, summary }, fromLibrary) {
    await this.#startWithDraft(draft);
    await fromLibrary.erase(Object.assign(summary, { deletedAt: Date.now() }));
  }

  async #startWithDraft({ text, parts }) {
    await this.#open(null);
    if (text || parts.length) this.#conversation.saveDraft({ text, parts });
    this.#draw();
  }

  async #followOtherTab() {
    clearTimeout(this.#otherTabTimer);
    this.#otherTabTimer = setTimeout(() => this.#draw(), OTHER_TAB_SILENCE_MS); // That tab may close in mid-answer.
    const { summary, draft } = this.#conversation;
    if (!summary.deletedAt) {
      if (draft.edit?.messageId !== this.#drawnEdit?.messageId) this.#offerEditBack(this.#drawnEdit);
      return this.#draw();
    }
    this.#stop();
    await this.#startWithDraft(draft);
    notify(`Another tab deleted “${summary.title}”.`);
  }

  /** Opens a conversation, or a new one if there is none with this id. */
  async #open(id) {
    const opening = ++this.#latestOpening;
    const library = this.#library;
    const summary = library.summary(id);
    const conversation = summary && !summary.deletedAt ? await library.conversation(id) : library.create();
    if (!conversation) {
      notify("This browser could not read that conversation. Reload the page.", { isError: true });
      return this.#conversation?.summary.key[0] === library.owner || this.#open(null);
    }
    if (opening !== this.#latestOpening) return;
    this.#conversation = conversation;
    this.#openInTab.set({ owner: library.owner, id: conversation.id });
    this.#draw();
    this.#transcript.follow();
  }

  async #openFromList(id, messageId) {
    const wasOpen = id === this.#conversation.id;
    if (!wasOpen) await this.#open(id);
    this.#showPanel(null);
    const match = this.#conversation.message(messageId);
    if (!match) return;
    if (!this.#running.has(this.#conversation)) this.#conversation.select(match);
    this.#draw();
    this.#transcript.reveal(match);
  }

  async #startNew() {
    await this.#open(null);
    this.#showPanel(null);
    this.#composer.focus();
  }

  #removeConversation(summary) {
    const library = this.#library;
    const setDeletedAt = (deletedAt) => library.saveSummary(Object.assign(summary, { deletedAt }));
    this.#stop();
    setDeletedAt(Date.now());
    this.#open(library.list[0]?.id);
    $("#new-chat").focus();
    const undo = () => {
      setDeletedAt(undefined);
      this.#open(summary.id);
    };
    notify(`Deleted “${summary.title}”.`, { undo, onFinal: () => library.erase(summary) });
  }

  // Answers.

  #mayAnswer() {
    if (this.#running.has(this.#conversation) || this.#conversation.isAnsweredElsewhere) return false;
    if (!this.#app.session.user.needs_key) return this.#settings.check();
    this.#app.keyDialog.open();
    return false;
  }

  #send(parts) {
    if (!this.#mayAnswer()) return false;
    const question = this.#conversation.add(this.#conversation.path.at(-1)?.id ?? null, { role: "user", parts });
    this.#answerAfter(question.id);
    return true;
  }

  /** Starts a new answer. Any that the message has already stays, as an earlier version. */
  #answerAfter(parentId) {
    if (!this.#mayAnswer()) return;
    this.#run(this.#conversation.add(parentId, { role: "assistant", parts: [] }));
  }

  async #run(message) {
    const { session, models } = this.#app;
    const conversation = this.#conversation;
    const running = new RunningAnswer(conversation, message, () => conversation === this.#conversation && this.#transcript.drawSoon(message));
    if ($("#messages").contains(document.activeElement)) this.#composer.focus();
    this.#running.set(conversation, running);
    this.#errors.delete(conversation);
    this.#draw();
    this.#transcript.follow();

    // The model is looked up afresh, since the daemon may have restarted with another context or other defaults.
    const failure = await running.run(session.key, async (signal) => {
      await models.refresh(signal);
      const entry = this.#modelOf(conversation);
      if (!entry) throw new Error("This server has no model that can chat. The Models page lists what it has.");
      const about = await models.about(entry, signal);
      this.#settings.setAbout(about);
      conversation.update({ model: entry.id });
      const settings = this.#settings.read();
      return { ...settings, fields: { model: entry.id, ...settings.fields }, limitTokens: about.request_tokens };
    });

    this.#running.delete(conversation);
    if (failure) this.#errors.set(conversation, failure.text);
    if (failure?.status === 401) session.refresh().catch(() => {});
    if (conversation !== this.#conversation || conversation.summary.key[0] !== this.#owner) return;
    announce(plainText(message.parts));
    this.#draw();
  }

  /** Stops the open conversation's answer. Returns whether there was one. */
  #stop() {
    const running = this.#running.get(this.#conversation);
    running?.stop();
    return Boolean(running);
  }

  // Messages.

  #showVersion(version, control) {
    this.#conversation.select(version);
    this.#errors.delete(this.#conversation);
    this.#draw();
    this.#transcript.focus(version, control);
  }

  /** Changes a message's fields, and offers to undo that. */
  #changeMessage(message, fields, notice, onFinal, conversation = this.#conversation) {
    const before = Object.fromEntries(Object.keys(fields).map((name) => [name, message[name]]));
    const undo = () => {
      const hasChangedAgain = Object.keys(fields).some((name) => JSON.stringify(message[name]) !== JSON.stringify(fields[name]));
      if (hasChangedAgain) return this.#changeMessage(message, before, "That undid a later change too.", undefined, conversation);
      conversation.change(message, before);
      if (!this.#running.has(conversation)) conversation.select(message);
      this.#draw();
    };
    conversation.change(message, fields);
    conversation.update({ editedAt: Date.now() });
    this.#errors.delete(conversation);
    this.#draw();
    notify(notice, { undo, onFinal });
  }

  #removeMessage(message) {
    const conversation = this.#conversation;
    const index = conversation.path.indexOf(message);
    const erase = () => message.deletedAt && !conversation.summary.deletedAt && conversation.erase(message);
    this.#changeMessage(message, { deletedAt: Date.now() }, "Deleted the message.", erase);
    this.#transcript.focus(conversation.path[index] ?? conversation.path.at(-1));
  }

  /** Opens a message's editor or stores its text. With null, it closes the editor. */
  #setEdit(message, text) {
    const conversation = this.#conversation;
    const before = conversation.draft.edit;
    const isTyping = text !== null && before?.messageId === message.id;
    conversation.saveDraft({ edit: text === null ? undefined : { messageId: message.id, text } });
    this.#drawnEdit = conversation.draft.edit;
    if (isTyping) return;
    this.#draw();
    this.#transcript.focus(message, text === null ? "Edit" : "editor");
    this.#offerEditBack(before);
  }

  /** For an editor that has closed with its text unsaved. */
  #offerEditBack(before) {
    const conversation = this.#conversation;
    const edited = conversation.message(before?.messageId);
    if (!edited || before.text === plainText(edited.parts)) return;
    const undo = () => {
      conversation.saveDraft({ edit: before });
      this.#draw();
    };
    notify("Your edit was not saved.", { undo });
  }

  /** With `asksAgain` the edited question is a new version, which is answered. Otherwise the message changes in place. */
  #saveEdit(message, text, asksAgain) {
    const conversation = this.#conversation;
    const parts = partsOf(text.trim() && text, attachmentsOf(message.parts));
    if (!parts.length) return notify("A message cannot be empty. To remove it, choose Cancel and then Delete.", { isError: true });
    if (asksAgain && !this.#mayAnswer()) return;
    conversation.saveDraft({ edit: undefined });
    const isChanged = text !== plainText(message.parts);
    if (asksAgain) return this.#answerAfter(isChanged ? conversation.add(message.parentId, { role: "user", parts }).id : message.id);
    if (isChanged) this.#changeMessage(message, { parts, logprobs: undefined, timings: undefined }, "Saved the edit.");
    this.#draw();
    this.#transcript.focus(message, "Edit");
  }

  // Drawing.

  #draw() {
    const conversation = this.#conversation;
    const running = this.#running.get(conversation);
    this.#drawnEdit = conversation.draft.edit;
    this.#transcript.show(conversation, running, this.#settings.showsProbabilities);
    this.#composer.show(conversation, Boolean(running));
    this.#sidebar.show(conversation.id);
    const otherTabNote = conversation.isAnsweredElsewhere ? "Another tab is answering in this conversation." : "";
    setText($("#chat-error"), this.#errors.get(conversation) ?? otherTabNote);
    this.#drawModel();
  }

  #modelOf(conversation) {
    const { models } = this.#app;
    return models.choose(models.chatEntries, conversation.summary.model, this.#lastModel.get());
  }

  /** Draws what depends on the chosen model: the picker, the share of its context that is used, and its defaults. */
  #drawModel() {
    if (!this.#conversation) return;
    const { models } = this.#app;
    const entry = this.#modelOf(this.#conversation);
    fillModelPicker($("#model"), models.chatEntries, entry);
    setText($("#welcome h2"), entry?.id ?? "Treadle");
    const timings = this.#conversation.path.findLast((message) => message.timings)?.timings;
    const usedTokens = timings && timings.prompt_n + timings.cache_n + timings.predicted_n;
    setText($("#context"), entry && usedTokens ? `${count(usedTokens)} / ${count(entry.meta.n_ctx)}` : "");

    const version = entry && `${entry.id} ${entry.created}`;
    if (!version || version === this.#describedModel || entry.status.failed) return;
    this.#describedModel = version;
    models.about(entry).then(
      (about) => version === this.#describedModel && this.#settings.setAbout(about),
      () => (this.#describedModel = ""), // Sending a message asks again, and says what is wrong.
    );
  }

  /** On a narrow screen, shows "sidebar" or "settings" in place of the conversation, or with null the conversation. */
  #showPanel(panel) {
    const before = $("#chat").dataset.panel;
    $("#chat").dataset.panel = panel ?? "";
    for (const name of ["sidebar", "settings"]) $(`#open-${name}`).ariaExpanded = name === $("#chat").dataset.panel;
    if (panel) $(`#close-${panel}`).focus();
    else if (before) $(`#open-${before}`).focus();
  }
}
