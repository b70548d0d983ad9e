// The live view: throughput, the queue, and each worker's slots and KV pages, sampled every second.

import { fetchJson } from "../api/client.js";
import { $, el, replaceChanged, setText, sleep } from "../render/dom.js";
import { bytes, count, counted, moment, percent } from "../render/numbers.js";
import { bar, figures, legend, plot } from "../render/plot.js";

const SHOWN_SECONDS = 60;
const MAX_GAP_SECONDS = 10; // a rate over a longer silence would say nothing about now
const MAX_DRAWN_SLOTS = 256;
const MAX_SHOWN_LOSSES = 10;

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

/** Tokens a second since the sample before. A worker that was replaced counts from 0 again. */
function rate(now, before, key) {
  const gained = (worker) => {
    const previous = before.workers.find((earlier) => earlier.id === worker.id && earlier.restarts === worker.restarts);
    return Math.max(0, worker[key] - (previous?.[key] ?? 0));
  };
  return sum(now.workers, gained) / (now.seconds - before.seconds);
}

const slotCell = (state) => el("i", { class: { generating: "s0", prompt: "s1" }[state], title: state });

function workerCard(worker, slots = []) {
  const { used_pages: used, cached_pages: cached, total_pages: total } = worker;
  const pages = `${count(used)} in use and ${count(cached)} cached, of ${count(total)}`;
  const devices = worker.placement.map((run) => `${run.layers} layers on ${run.device === "cpu" ? "the CPU" : run.name}, ${bytes(run.bytes)}`);
  const counts = [`${counted(worker.generated_tokens, "token")} generated`, counted(worker.preemptions, "preemption"), counted(worker.restarts, "restart")];
  const heading = (name, value) => el("p", { class: "row" }, el("b", {}, name), el("span", { class: "hint" }, value));
  return el(
    "article",
    { class: "card worker" },
    el("div", { class: "row" }, el("h3", {}, `Worker ${worker.id}`), el("span", { class: `badge ${worker.state}` }, worker.state)),
    el("p", { class: "hint" }, [worker.model, ...devices, worker.kernels, worker.node].filter(Boolean).join(" · ")),
    (worker.error || worker.warning) && el("p", { class: "error" }, worker.error || worker.warning),
    heading("Slots", `${worker.busy_slots} of ${worker.slots} busy`),
    el("div", { class: "slots" }, slots.slice(0, MAX_DRAWN_SLOTS).map(slotCell)),
    legend([["generating", "s0"], ["reading its prompt", "s1"]]),
    heading("KV pages", pages),
    bar([[used, "s0"], [cached, "s2"]], total, pages),
    legend([["in use", "s0"], ["cached", "s2"]]),
    el("p", { class: "hint" }, counts.join(" · ")),
  );
}

function draw({ workers, activity, seconds }, rates) {
  const { prompt_tokens: prompts, cached_tokens: cached } = activity;
  const recent = rates.slice(-3);
  const speed = recent.length ? count(sum(recent, (sample) => sample.generated) / recent.length, 1) : "–";
  const ready = workers.filter((worker) => worker.state === "ready");
  const tiles = [
    ["Tokens/s", speed, "generated"],
    ["Busy slots", count(sum(workers, (worker) => worker.busy_slots)), `of ${count(sum(workers, (worker) => worker.slots))}`],
    ["Queue", count(activity.queued), "waiting for a slot"],
    ["Cache hits", prompts ? percent(cached / prompts) : "–", prompts ? `of ${count(prompts)} prompt tokens` : "of prompt tokens"],
    ["Workers", count(ready.length), `ready, of ${count(workers.length)}`],
  ];
  const x = { low: -SHOWN_SECONDS, high: 0, ticks: [-60, -45, -30, -15, 0], show: (value) => (value ? `${-value} s` : "now") };
  const history = (title, key, kind) => {
    const points = rates.map((sample) => [sample.seconds - seconds, sample[key]]);
    const summary = `${title}: ${count(points.at(-1)?.[1] ?? 0)} now`;
    return plot({ title, summary, series: [{ kind, points }], x, leastStep: 1, fills: true });
  };
  replaceChanged($("#figures"), figures(tiles));
  replaceChanged($("#rates"), [history("Generated tokens/s", "generated", "s0"), history("Computed tokens/s, with prompts", "computed", "s1")]);
  replaceChanged($("#workers"), workers.map((worker) => workerCard(worker, activity.slots[worker.id])));
}

function drawLosses(losses) {
  const latest = losses.sort((a, b) => b.at - a.at).slice(0, MAX_SHOWN_LOSSES);
  const line = ({ id, model, at, cause }) => el("li", {}, `Worker ${id} of ${model} was lost at ${moment(1000 * at)}: ${cause}`);
  $("#losses").hidden = !latest.length;
  replaceChanged($("#losses ul"), latest.map(line));
}

/** Once opened it keeps sampling, so that the plots cover a chat in the other view. */
export class LiveView {
  #app;
  #before = null;
  #rates = [];
  #losses = new Map(); // all that were seen, since the daemon tells only of each worker's last, and a worker may leave
  #isSampling = false;

  constructor(app) {
    this.#app = app;
  }

  async show() {
    const { session, keyDialog } = this.#app;
    if (!keyDialog.guard($("#live")) || this.#isSampling) return;
    for (this.#isSampling = true; session.admin.may_watch; await sleep(1)) {
      if (document.hidden) continue;
      const failure = await this.#sample().catch((error) => error);
      setText($("#live-error"), failure?.message ?? "");
      $("#live").classList.toggle("stale", Boolean(failure));
      if ([401, 403].includes(failure?.status)) await session.refresh().catch(() => {});
    }
    this.#isSampling = false;
  }

  async #sample() {
    const options = { key: this.#app.session.adminKey };
    const [workers, activity] = await Promise.all([fetchJson("workers", options), fetchJson("console/activity", options)]);
    const [now, before] = [{ workers, activity, seconds: performance.now() / 1000 }, this.#before];
    if (before && now.seconds - before.seconds < MAX_GAP_SECONDS) {
      this.#rates.push({ seconds: now.seconds, generated: rate(now, before, "generated_tokens"), computed: rate(now, before, "computed_tokens") });
    } else this.#rates = [];
    this.#rates = this.#rates.filter((past) => now.seconds - past.seconds <= SHOWN_SECONDS);
    this.#before = now;
    for (const { id, model, last_loss: loss } of workers) if (loss) this.#losses.set(`${id} ${loss.at}`, { id, model, ...loss });
    if ($("#live").hidden) return;
    draw(now, this.#rates);
    drawLosses([...this.#losses.values()]);
  }
}
