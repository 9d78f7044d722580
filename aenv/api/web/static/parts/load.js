// A sandbox's load over time, and the node's log of it. Both are what the node has already noted.

import { h } from "../core/dom.js";
import { bytes, clock, number } from "../core/format.js";
import { watch } from "../core/live.js";
import { get, path } from "../data/api.js";
import { pollInterval } from "../data/sandboxes.js";
import { emptyState, loaded } from "./controls.js";
import { logLines } from "./log.js";

const MAX_SAMPLES = 720;
const MAX_LOG_ENTRIES = 200;
const MIN_INTERVAL = 5000;
const CHARTS = [
  { title: "CPU", of: (x) => x.cpuUsedPct, limit: () => 100, write: (x) => `${number(x)}%` },
  { title: "Memory", of: (x) => x.memUsed, limit: (x) => x.memTotal, write: bytes },
  { title: "Disk", of: (x) => x.diskUsed, limit: (x) => x.diskTotal, write: bytes },
];

function chart({ title, of, limit, write }, samples) {
  const [first, last] = [samples[0], samples.at(-1)];
  const span = last.timestampUnix - first.timestampUnix;
  const y = (sample) => 100 - Math.min(100 * (of(sample) / limit(last) || 0), 100);
  const points = span
    ? samples.map((x) => `${(100 * (x.timestampUnix - first.timestampUnix)) / span},${y(x)}`)
    : [`0,${y(last)}`, `100,${y(last)}`];
  const peak = write(Math.max(...samples.map(of)));
  return h(
    "figure.card.chart",
    h(
      "figcaption",
      h("span.muted", title),
      h("b", write(of(last))),
      h("span.faint", `peak ${peak} of ${write(limit(last))}`),
    ),
    h(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true },
      h("path.grid", { d: "M0 0H100M0 50H100M0 100H100" }),
      h("polygon", { points: `0,100 ${points.join(" ")} 100,100` }),
      h("polyline", { points: points.join(" ") }),
    ),
    h("div.axis", h("span", clock(first.timestamp)), h("span", clock(last.timestamp))),
  );
}

function charts(sandbox, every) {
  async function load(signal, last = []) {
    const start = (last.at(-1)?.timestampUnix ?? -1) + 1;
    const newer = await get(path`/sandboxes/${sandbox.id}/metrics`, { start }, signal);
    return [...last, ...newer].slice(-MAX_SAMPLES);
  }
  return loaded(watch(`metrics ${sandbox.id}`, load, every), "the load", (samples) =>
    samples.length
      ? h(
          "div.charts",
          CHARTS.map((each) => chart(each, samples)),
        )
      : emptyState("No samples", h("p", "The node samples a sandbox while it runs.")),
  );
}

export function loadPanel(sandbox) {
  const every = Math.max(pollInterval(sandbox), MIN_INTERVAL);
  const query = { direction: "backward", limit: MAX_LOG_ENTRIES };
  const load = (signal) => get(path`/v2/sandboxes/${sandbox.id}/logs`, query, signal);
  return [
    sandbox.state !== "ended" && charts(sandbox, every),
    loaded(watch(`log ${sandbox.id}`, load, every), "the log", ({ logs }) =>
      h("div.card", h("div.card-head", h("b", "The node's log")), logLines(logs.toReversed())),
    ),
  ];
}
