// Two sandboxes side by side: where their labels, their histories and their changes differ.

import { address, go } from "../core/address.js";
import { h } from "../core/dom.js";
import { shortId } from "../core/format.js";
import { memoized } from "../core/live.js";
import { oneLine } from "../core/text.js";
import { sharedLength, watchHistory } from "../data/history.js";
import { watchSandbox, watchSandboxes } from "../data/sandboxes.js";
import { changesOf, diffOf, requestDiff, scopeForm } from "../parts/changes.js";
import { breadcrumb, linkRow, loaded, select } from "../parts/controls.js";
import { entryList, foldedEntries, gapsNotice, tally } from "../parts/history.js";
import {
  compareAddress,
  labelChip,
  notFound,
  sandboxLink,
  stateOf,
} from "../parts/sandbox-parts.js";
import { describeByLabels, siblingsOf } from "../parts/siblings.js";

const MAX_LABELS = 100;
const MAX_CHOICES = 1024;
const TABS = new Map([
  ["", ["History", histories]],
  ["changes", ["Changes", changes]],
]);

const columns = (pair, show) =>
  h(
    "div.columns",
    pair.map((each, side) => h("section.panel", show(each, side))),
  );

const chips = (labels) => labels.slice(0, MAX_LABELS).map(([key, value]) => labelChip(key, value));

const isShared = ([key, value], other) => other.labels.get(key) === value;

function histories(pair) {
  const resources = pair.map(watchHistory);
  const waiting = resources.find((each) => !each.value);
  if (waiting) return loaded(waiting, "the history");
  const [left, right] = resources.map((each) => each.value.entries);
  const shared = sharedLength(left, right);
  const name = pair.map(({ id }) => id).join(" ");
  return [
    foldedEntries(name, h("b", "In common"), left.slice(0, shared)),
    columns(pair, (sandbox, side) => {
      const history = resources[side].value;
      const rest = history.entries.slice(shared);
      return [
        gapsNotice(history),
        h(
          "div.card",
          h("div.card-head", h("b.id", shortId(sandbox.id)), h("span.muted", tally(rest))),
          entryList(`${name} ${side}`, rest),
        ),
      ];
    }),
  ];
}

function changes(pair) {
  const onRequest = () => pair.forEach(requestDiff);
  const paths = pair.map((sandbox, side) => {
    const diff = sandbox.state !== "ended" && diffOf(sandbox)?.value;
    const pathsOf = () => diff && new Set(diff.changes.map((change) => change.path));
    return memoized(`paths ${side}`, [diff], pathsOf);
  });
  return [
    scopeForm(onRequest),
    columns(pair, (sandbox, side) => [
      h("h3.id.when-stacked", shortId(sandbox.id)),
      changesOf(sandbox, onRequest, paths[1 - side]),
    ]),
  ];
}

function siblingPicker(pair, side, tab) {
  const { members, scoreLabel, telling } = siblingsOf(pair[side]);
  const keys = scoreLabel ? [scoreLabel.key, ...telling] : telling;
  const choices = members
    .filter((each, position) => position < MAX_CHOICES || each.id === pair[side].id)
    .map((each) => [each.id, `${shortId(each.id)}  ${oneLine(describeByLabels(each, keys), 60)}`]);
  const choose = (id) => go(compareAddress(...pair.map((x) => x.id).with(side, id), tab));
  return choices.length > 2 && select("Sibling", pair[side].id, choices, choose);
}

function heading(pair, side, tab) {
  const sandbox = pair[side];
  const own = [...sandbox.labels].filter((label) => !isShared(label, pair[1 - side]));
  return h(
    "div.card.compared",
    h(
      "header",
      h("h2", sandboxLink(sandbox.id)),
      stateOf(sandbox),
      h("span.spacer"),
      siblingPicker(pair, side, tab),
    ),
    h("div.chips", own.length ? chips(own) : h("span.faint", "No label of its own")),
  );
}

export function compareView(leftId, rightId, tab = "") {
  if (!rightId || !TABS.has(tab)) return null;
  watchSandboxes(); // For the siblings, and for the labels of a sandbox that has ended.
  const ids = [leftId, rightId];
  const watched = ids.map(watchSandbox);
  const title = `Compare ${ids.map(shortId).join(" and ")}`;
  const missing = watched.findIndex(({ sandbox }) => !sandbox);
  if (missing >= 0) {
    const state = loaded(watched[missing].resource, "the sandbox", () => notFound(ids[missing]));
    return { title, content: h("div.page", state) };
  }
  const pair = watched.map(({ sandbox }) => sandbox);
  const tabs = [...TABS].map(([name, [text]]) => ({
    text,
    href: compareAddress(...ids, name),
    isCurrent: name === tab,
  }));
  const [, panel] = TABS.get(tab);
  const content = h(
    "div.page",
    h(
      "header.page-head",
      breadcrumb("Runs", address([])),
      h("h1", "Compare"),
      h("div.chips", chips([...pair[0].labels].filter((label) => isShared(label, pair[1])))),
    ),
    columns(pair, (_, side) => heading(pair, side, tab)),
    linkRow("tabs", "Comparison", tabs),
    h("section.panel", { key: tab }, panel(pair)),
  );
  return { title, content };
}
