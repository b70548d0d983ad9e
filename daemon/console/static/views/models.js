// The Models view: each model's state and size, its adapters, and buttons that load and unload it.

import { fetchJson } from "../api/client.js";
import { $, button, el, replaceKeepingFocus, setText, sleep } from "../render/dom.js";
import { bytes, count, percent } from "../render/numbers.js";
import { compactNumber } from "../render/plot.js";

const TASKS = { generation: "Chat", embedding: "Embeddings", reranking: "Reranking" };

export class ModelsView {
  #app;
  #underWay = new Map(); // "load" or "unload", by model
  #isPolling = false;

  constructor(app) {
    this.#app = app;
    app.models.addEventListener("change", () => this.#draw());
  }

  async show() {
    this.#draw();
    if (this.#isPolling) return;
    for (this.#isPolling = true; !$("#models").hidden; await sleep(1)) {
      if (!document.hidden) await this.#app.models.refresh().catch(() => {}); // The header reports a daemon that is away.
    }
    this.#isPolling = false;
  }

  #draw() {
    const { models, session, keyDialog } = this.#app;
    const ids = new Set(models.entries.map((entry) => entry.id));
    const cards = models.entries.filter((entry) => !ids.has(entry.parent)).map((entry) => this.#card(entry));
    replaceKeepingFocus($("#model-cards"), cards);
    replaceKeepingFocus($("#models-refusal"), [!session.admin.may_control && keyDialog.refusal("Loading or unloading a model")]);
  }

  #card({ id, meta, status, parent }) {
    const { models, session } = this.#app;
    const underWay = this.#underWay.get(id);
    const state = underWay === "unload" ? "unloading" : status.failed ? "failed" : status.value;
    const progress = status.progress === undefined ? "" : ` ${percent(status.progress)}`;
    const facts = meta && [TASKS[meta.task], `${compactNumber(meta.n_params)} parameters`, meta.ftype, bytes(meta.size), `context of ${count(meta.n_ctx)} tokens`];
    const adapters = models.entries.filter((entry) => entry.parent === id).map((entry) => entry.id);
    const action = ["loaded", "loading"].includes(status.value) ? "unload" : "load";
    const label = action === "load" ? "Load" : "Unload";
    const control = button(label, () => underWay || this.#control(id, action), { class: null, "aria-label": `${label} ${id}`, "aria-disabled": underWay && "true", "data-focus": id });
    return el(
      "article",
      { class: "card model" },
      el("div", { class: "row" }, el("h3", {}, id), el("span", { class: `badge ${state}` }, state + progress)),
      facts && el("p", { class: "hint" }, facts.join(" · ")),
      parent && el("p", { class: "hint" }, `An adapter of ${parent}`),
      adapters.length > 0 && el("p", { class: "hint" }, `Adapters: ${adapters.join(", ")}`),
      status.replacing && el("p", { class: "hint" }, "A new version is on its way."),
      underWay === "unload" && el("p", { class: "hint" }, "It unloads when its answers have ended."),
      status.error && el("p", { class: "error" }, `${status.failed ? "It" : "Its replacement"} failed: ${status.error}`),
      session.admin.may_control && !parent && el("div", {}, control),
    );
  }

  async #control(model, action) {
    const { models, session } = this.#app;
    this.#underWay.set(model, action);
    setText($("#models-error"), "");
    this.#draw();
    try {
      await fetchJson(`models/${action}`, { key: session.adminKey, body: { model } });
      await models.refresh();
    } catch (error) {
      setText($("#models-error"), `Could not ${action} ${model}. ${error.message}`);
    }
    this.#underWay.delete(model);
    this.#draw();
  }
}
