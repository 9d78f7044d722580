// What sandboxes can be sorted and grouped by: their labels, and a few fields of their own.

import { oneLine } from "../core/text.js";

const LABEL = "label:";
const NUMBER = /^[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?$/i;
const MAX_NUMBER_LENGTH = 40;
const MAX_COMPARED_LENGTH = 200;
const SCORE_LABELS = ["reward", "score", "return"];

const collator = new Intl.Collator("en", { numeric: true });

export const OWN_FIELDS = new Map([
  ["started", { title: "Started", of: (sandbox) => sandbox.startedAt }],
  ["state", { title: "State", of: (sandbox) => sandbox.endReason ?? sandbox.state }],
  ["template", { title: "Template", of: (sandbox) => sandbox.template }],
  ["parent", { title: "Parent", of: (sandbox) => sandbox.parent ?? undefined }],
  ["node", { title: "Node", of: (sandbox) => sandbox.node }],
]);

export const labelField = (key) => ({
  name: LABEL + key,
  title: oneLine(key, 60),
  label: key,
  of: (sandbox) => sandbox.labels.get(key),
});

/** The field that an address names, if it is one. */
export function fieldNamed(name) {
  if (name?.startsWith(LABEL)) return labelField(name.slice(LABEL.length));
  return OWN_FIELDS.has(name) ? { name, ...OWN_FIELDS.get(name) } : null;
}

/** A value as a finite number, or NaN. */
export function toNumber(value) {
  if (typeof value === "number") return value;
  const number = value?.length <= MAX_NUMBER_LENGTH && NUMBER.test(value) ? Number(value) : NaN;
  return Number.isFinite(number) ? number : NaN;
}

/** Sorts by a value. In either direction numbers come first, then text, then what has no value. */
export function sortedBy(items, valueOf, isDescending) {
  const sign = isDescending ? -1 : 1;
  const keyed = items.map((item) => {
    const value = valueOf(item);
    const number = toNumber(value);
    const rank = value === undefined ? 2 : Number.isNaN(number) ? 1 : 0;
    return { item, number, rank, text: rank === 1 ? value.slice(0, MAX_COMPARED_LENGTH) : "" };
  });
  const compare = (a, b) => (a.rank ? collator.compare(a.text, b.text) : a.number - b.number);
  return keyed.sort((a, b) => a.rank - b.rank || sign * compare(a, b)).map(({ item }) => item);
}

export const newestFirst = (sandboxes) =>
  sandboxes.toSorted((a, b) => b.startedAt - a.startedAt || (a.id < b.id ? -1 : 1));

/** Describes each label that the sandboxes have, the most common first. */
export function surveyLabels(sandboxes) {
  const found = new Map();
  for (const { labels } of sandboxes) {
    for (const [key, value] of labels) {
      if (!found.has(key)) {
        found.set(key, { key, first: value, count: 0, numbers: 0, low: 0, high: 0, width: 0 });
      }
      const label = found.get(key);
      const number = toNumber(value);
      label.count += 1;
      label.varies ||= value !== label.first;
      label.width = Math.max(label.width, value.length);
      if (Number.isNaN(number)) continue;
      label.numbers += 1;
      label.low = Math.min(label.low, number);
      label.high = Math.max(label.high, number);
    }
  }
  return [...found.values()]
    .map((label) => ({ ...label, isNumeric: label.numbers * 2 > label.count }))
    .sort((a, b) => b.count - a.count || collator.compare(a.key, b.key));
}

/** The label that says how well a rollout did, by its usual names. */
export const usualScore = (survey) =>
  SCORE_LABELS.map((key) => survey.find((each) => each.key === key && each.isNumeric)).find(
    Boolean,
  );

export const numbersOf = (sandboxes, key) =>
  sandboxes.map((each) => toNumber(each.labels.get(key))).filter(Number.isFinite);
