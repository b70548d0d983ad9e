// The list of conversations, with search, rename, delete, export and import.

import { $, button, download, el, replaceKeepingFocus, setText } from "../render/dom.js";
import { notify } from "../render/notices.js";
import { count, counted } from "../render/numbers.js";
import { exportFile, importFile, ImportError } from "../store/transfer.js";

const PAGE_ROWS = 50;
const MAX_TITLE_CHARACTERS = 200;

export class Sidebar {
  #library = null;
  #actions;
  #openId = null;
  #renamedId = null;
  #shownRows = PAGE_ROWS;
  #draws = 0;
  #drawnFrom = "";
  #isScheduled = false;

  /** `actions` are the chat view's: open(id, messageId) and remove(summary). */
  constructor(actions) {
    this.#actions = actions;
    $("#search").addEventListener("focus", () => this.#library.prepareSearch());
    $("#search").addEventListener("input", () => {
      this.#shownRows = PAGE_ROWS;
      this.#draw();
    });
    $("#export-all").addEventListener("click", () => this.exportAll());
    const chooser = $("#import-files");
    $("#import").addEventListener("click", () => chooser.click());
    chooser.addEventListener("change", async () => {
      const files = [...chooser.files];
      chooser.value = "";
      for (const file of files) await this.#import(file);
    });
  }

  setLibrary(library) {
    this.#library = library;
    this.#renamedId = null;
    $("#search").value = "";
    library.addEventListener("list", () => this.#drawSoon());
  }

  /** Marks the conversation that is open. */
  show(openId) {
    this.#openId = openId;
    this.#draw();
  }

  exportAll() {
    const { list } = this.#library;
    if (!list.length) return notify("There is no conversation to export.");
    return this.#export(list, `treadle-conversations-${new Date().toISOString().slice(0, 10)}`);
  }

  async #export(summaries, name) {
    const { file, unreadCount } = await exportFile(this.#library, summaries);
    download(file, `${name}.json`);
    if (unreadCount) notify(`The export lacks ${counted(unreadCount, "conversation")} that this browser could not read.`, { isError: true });
  }

  async #import(file) {
    try {
      const { addedCount, totalCount } = await importFile(this.#library, file);
      const known = totalCount > addedCount ? ` ${count(totalCount - addedCount)} ${totalCount - addedCount === 1 ? "was" : "were"} here already.` : "";
      notify(`Imported ${counted(addedCount, "conversation")}.${known}`);
    } catch (error) {
      notify(`Nothing was imported. ${file.name} ${error instanceof ImportError ? error.message : "could not be read"}.`, { isError: true });
    }
  }

  #drawSoon() {
    if (this.#isScheduled) return;
    this.#isScheduled = true;
    requestAnimationFrame(() => {
      this.#isScheduled = false;
      if (!this.#renamedId) this.#draw();
    });
  }

  async #draw() {
    const draw = ++this.#draws;
    const query = $("#search").value.trim();
    const matches = query ? await this.#library.search(query) : this.#library.list.map((summary) => ({ summary }));
    if (draw !== this.#draws) return;
    setText($("#list-status"), query ? `${counted(matches.length, "conversation")} found` : matches.length ? "" : "Your conversations will be listed here.");
    const shown = matches.slice(0, this.#shownRows);
    // Rows that are replaced between a button's press and its release would lose the click.
    const source = JSON.stringify([this.#library.owner, query, this.#openId, this.#renamedId, matches.length, shown.map(({ summary }) => [summary.id, summary.title])]);
    if (source === this.#drawnFrom) return;
    this.#drawnFrom = source;
    const showMore = () => {
      this.#shownRows += 4 * PAGE_ROWS;
      this.#draw();
    };
    const more = matches.length > shown.length && el("li", {}, button(`Show more (${count(matches.length - shown.length)} left)`, showMore, { "data-focus": "more" }));
    replaceKeepingFocus($("#conversations"), [...shown.map((match) => this.#row(match)), more]);
  }

  #row({ summary, messageId, snippet }) {
    if (summary.id === this.#renamedId) return el("li", {}, this.#titleField(summary));
    const isOpen = summary.id === this.#openId;
    const open = el(
      "button",
      { type: "button", class: "title", title: summary.title, "data-focus": summary.id, onclick: () => this.#actions.open(summary.id, messageId) },
      el("span", {}, summary.title),
      snippet && el("span", { class: "hint" }, snippet()),
    );
    const rename = async () => {
      this.#renamedId = summary.id;
      await this.#draw();
      $("#conversations input").select();
    };
    const fileName = summary.title.replace(/[^\p{L}\p{N}]+/gu, " ").trim().slice(0, 60).toWellFormed() || "conversation";
    const tools = [
      button("Rename", rename, { "aria-label": "Rename this conversation" }),
      button("Export", () => this.#export([summary], fileName), { "aria-label": "Export this conversation" }),
      button("Delete", () => this.#actions.remove(summary), { "aria-label": "Delete this conversation" }),
    ];
    return el("li", { "aria-current": isOpen && "true" }, open, isOpen && el("div", { class: "tools" }, tools));
  }

  #titleField(summary) {
    const library = this.#library;
    const field = el("input", { "aria-label": "Title", value: summary.title, maxlength: MAX_TITLE_CHARACTERS, "data-focus": summary.id });
    const finish = (title) => {
      if (this.#renamedId !== summary.id) return;
      this.#renamedId = null;
      if (title && title !== summary.title) library.saveSummary(Object.assign(summary, { title, isNamed: true }));
      this.#drawSoon();
    };
    field.addEventListener("blur", () => finish(field.value.trim()));
    field.addEventListener("keydown", (event) => {
      if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
      event.preventDefault();
      event.stopPropagation();
      finish(event.key === "Enter" && field.value.trim());
    });
    return field;
  }
}
