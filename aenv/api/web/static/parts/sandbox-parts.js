// How a sandbox's id, state and labels look, wherever they appear.

import { address } from "../core/address.js";
import { h } from "../core/dom.js";
import { number, shortId } from "../core/format.js";
import { oneLine } from "../core/text.js";
import { toNumber } from "../data/fields.js";
import { labelTerm } from "../data/filter.js";
import { emptyState, meter, none, status } from "./controls.js";

const MAX_LINKED_LENGTH = 500;
const HISTOGRAM_BARS = 10;

/** For each end reason: its title, its tone and its cause. */
const END_REASONS = new Map([
  ["killed", ["Killed", "ended", "A client asked the node to end it."]],
  ["timeout", ["Timed out", "ended", "Its deadline passed, or its retention while paused."]],
  ["shutdown", ["Shut down", "ended", "The guest restarted, halted or powered off."]],
  ["out_of_memory", ["Out of memory", "bad", "The guest or its host ran out of memory."]],
  ["panic", ["Panicked", "bad", "The guest's kernel panicked."]],
  ["crashed", ["Crashed", "bad", "The VMM or its storage failed."]],
  ["node_lost", ["Node lost", "bad", "Its node or its worker died."]],
]);

export const describeEnd = (reason) => END_REASONS.get(reason) ?? ["Ended", "ended", reason ?? ""];

export function stateOf(sandbox) {
  if (sandbox.state === "running") return status("Running", "good");
  return sandbox.state === "paused"
    ? status("Paused", "paused")
    : status(...describeEnd(sandbox.endReason));
}

export const sandboxAddress = (id, tab) => address(["sandboxes", id, ...(tab ? [tab] : [])]);

export const sandboxLink = (id, props = {}) =>
  h("a.id", { href: sandboxAddress(id), title: id, ...props }, shortId(id));

export const compareAddress = (a, b, tab) => address(["compare", a, b, ...(tab ? [tab] : [])]);

export const labelValue = (value) =>
  value === undefined ? none() : h("span.text", { title: oneLine(value, 500) }, oneLine(value));

/** A numeric label's value with a bar. `label` is from `surveyLabels`. */
export function score(value, label) {
  const numeric = toNumber(value);
  if (Number.isNaN(numeric)) return labelValue(value);
  const title = `${oneLine(label.key)} = ${value}`;
  const bar = meter(Math.abs(numeric) / Math.max(-label.low, label.high), numeric < 0 && "bad");
  return h("span.score", { title }, h("b", number(numeric)), bar);
}

/** All histograms of a label span its whole range, so that groups can be compared. */
export function histogram(numbers, { low, high }) {
  const bars = Array(HISTOGRAM_BARS).fill(0);
  for (const each of numbers) {
    const share = (each - low) / (high - low) || 0;
    bars[Math.min(Math.floor(share * HISTOGRAM_BARS), HISTOGRAM_BARS - 1)] += 1;
  }
  const tallest = Math.max(...bars);
  return h(
    "span.histogram",
    { "aria-hidden": true },
    bars.map((bar) => h("span", { class: bar && "filled", style: { "--share": bar / tallest } })),
  );
}

/** A label as a link to all the sandboxes that have it. */
export function labelChip(key, value) {
  const isShort = key.length + value.length <= MAX_LINKED_LENGTH;
  return h(
    "a.chip",
    {
      key,
      href: isShort ? address([], { q: labelTerm(key, value) }) : null,
      title: oneLine(value, 2000),
    },
    h("span.text", oneLine(key, 60)),
    h("b.text", oneLine(value, 120)),
  );
}

export const notFound = (id) =>
  emptyState(
    "No such sandbox",
    h("p", h("code", oneLine(id, 40)), " ended long ago, belongs to another team, or never was."),
    h("a.button", { href: address([]) }, "See all runs"),
  );
