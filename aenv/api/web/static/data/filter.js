// The filter box's language: `run=42 reward<0.5 "two words"`. Every term must match.

import { toNumber } from "./fields.js";

const QUOTED = String.raw`"(?:[^"\\]|\\.)*"`;
const TERM = new RegExp(
  String.raw`(?:(${QUOTED}|[^\s"=!<>]+)(!=|<=|>=|=|<|>))?(${QUOTED}|\S+|(?<=[=<>]))`,
  "g",
);
const OPERATORS = new Map([
  ["=", (given, wanted) => given === wanted],
  ["!=", (given, wanted) => given !== wanted],
  ["<", (given, wanted) => toNumber(given) < toNumber(wanted)],
  ["<=", (given, wanted) => toNumber(given) <= toNumber(wanted)],
  [">", (given, wanted) => toNumber(given) > toNumber(wanted)],
  [">=", (given, wanted) => toNumber(given) >= toNumber(wanted)],
]);

function unquote(text) {
  try {
    return text.startsWith('"') ? JSON.parse(text) : text;
  } catch {
    return text;
  }
}

const quote = (text) => (/^[\w./:@+-]+$/.test(text) ? text : JSON.stringify(text));

/** The term that matches one value of a label. */
export const labelTerm = (key, value) => `${quote(key)}=${quote(value)}`;

/** A term has a `value`, and unless it is a bare word a `key` and an `operator`. */
export const parseTerms = (text) =>
  [...text.matchAll(TERM)]
    .filter(([, key, , value]) => key || value)
    .map(([, key, operator, value]) => ({
      key: key && unquote(key),
      operator,
      value: unquote(value),
    }));

/** The pairs that the node can filter by. */
export const exactLabels = (terms) =>
  terms.filter((term) => term.operator === "=").map((term) => [term.key, term.value]);

function mentions(sandbox, word) {
  const { id, parent, template, node, endReason, labels } = sandbox;
  const texts = [id, parent, template, node, endReason, ...labels.values()];
  return texts.some((text) => text?.toLowerCase().includes(word));
}

export const matches = (sandbox, terms) =>
  terms.every(({ key, operator, value }) =>
    operator
      ? OPERATORS.get(operator)(sandbox.labels.get(key), value)
      : mentions(sandbox, value.toLowerCase()),
  );
