// One sandbox: what it is, its siblings, and a tab for each question about it.

import { address } from "../core/address.js";
import { h } from "../core/dom.js";
import { MIB, bytes, shortId } from "../core/format.js";
import { memoized } from "../core/live.js";
import { clip, oneLine } from "../core/text.js";
import { newestFirst, surveyLabels, usualScore } from "../data/fields.js";
import { familyOf, treeRows } from "../data/rows.js";
import { allSandboxes, findSandbox, watchSandbox, watchSandboxes } from "../data/sandboxes.js";
import { actionButtons } from "../parts/actions.js";
import { changesPanel } from "../parts/changes.js";
import {
  breadcrumb,
  facts,
  iconButton,
  linkRow,
  loaded,
  notice,
  timeAgo,
} from "../parts/controls.js";
import { historyPanel } from "../parts/history.js";
import { loadPanel } from "../parts/load.js";
import { showMessage } from "../parts/overlays.js";
import {
  describeEnd,
  labelChip,
  notFound,
  sandboxAddress,
  sandboxLink,
  stateOf,
} from "../parts/sandbox-parts.js";
import { sandboxTable } from "../parts/sandbox-table.js";
import { selectionBar, tableState } from "../parts/selection.js";
import { compareButton, siblingsRail } from "../parts/siblings.js";
import { mountChips } from "../parts/volume-parts.js";

const MAX_CHIPS = 100;
const TABS = new Map([
  ["", ["History", historyPanel]],
  ["changes", ["Changes", changesPanel]],
  ["load", ["Load", loadPanel]],
  ["forks", ["Forks", forksPanel]],
]);

function forksPanel(sandbox) {
  const state = tableState("forks");
  const all = allSandboxes();
  const table = memoized("forks", [all, sandbox.id, state.collapsed], () => {
    const sandboxes = newestFirst(familyOf(sandbox, all, findSandbox)).reverse();
    const survey = surveyLabels(sandboxes);
    const rows = treeRows(sandboxes, findSandbox, state.collapsed);
    const varying = survey.filter((label) => label.varies || label.count < sandboxes.length);
    return { sandboxes, rows, survey: varying, scoreLabel: usualScore(survey) };
  });
  return [
    sandboxTable({ ...table, ...state, name: `forks ${sandbox.id}`, currentId: sandbox.id }),
    selectionBar(table.sandboxes, state.selected),
  ];
}

async function copyId(id) {
  await navigator.clipboard.writeText(id);
  showMessage("Copied the id.");
}

function endNotice({ endReason, endDetail }) {
  const [title, tone, cause] = describeEnd(endReason);
  const detail = endDetail && h("pre", clip(endDetail, 10_000));
  return notice(tone === "bad" ? tone : "", h("b", `${title}. `), cause, detail);
}

function head(sandbox, tab) {
  const { id, state, labels, parent, startedAt, endAt } = sandbox;
  const chips = [...labels].slice(0, MAX_CHIPS).map(([key, value]) => labelChip(key, value));
  return [
    h(
      "header.page-head",
      breadcrumb("Runs", address([])),
      h("h1.id", shortId(id), h("span.faint", id.slice(shortId(id).length))),
      navigator.clipboard && iconButton("copy", "Copy the id", () => copyId(id)),
      stateOf(sandbox),
      h("span.spacer"),
      h("div.actions", compareButton(sandbox, tab), actionButtons([sandbox])),
    ),
    labels.size > 0 &&
      h(
        "div.chips",
        { role: "group", "aria-label": "Labels" },
        chips,
        labels.size > MAX_CHIPS && h("span.muted", `and ${labels.size - MAX_CHIPS} more`),
      ),
    facts([
      ["Parent", parent && sandboxLink(parent)],
      ["Template", sandbox.template && h("span.text", oneLine(sandbox.template, 60))],
      ["Size", sandbox.cpus && `${sandbox.cpus} CPU, ${bytes(sandbox.memoryMB * MIB)}`],
      ["Node", sandbox.node],
      ["Started", startedAt && timeAgo(startedAt)],
      [state === "ended" ? "Ended" : "Deadline", state !== "paused" && endAt && timeAgo(endAt)],
    ]),
    mountChips(sandbox.mounts),
    state === "ended" && endNotice(sandbox),
  ];
}

export function sandboxView(id, tab = "") {
  if (!TABS.has(tab)) return null;
  watchSandboxes(); // For the siblings, and for the labels of a sandbox that has ended.
  const { resource, sandbox } = watchSandbox(id);
  const title = `Sandbox ${shortId(id)}`;
  if (!sandbox) {
    return {
      title,
      content: h(
        "div.page",
        loaded(resource, "the sandbox", () => notFound(id)),
      ),
    };
  }
  const tabs = [...TABS].map(([name, [text]]) => ({
    text,
    href: sandboxAddress(id, name),
    isCurrent: name === tab,
  }));
  const [, panel] = TABS.get(tab);
  const content = h(
    "div.with-rail",
    siblingsRail(sandbox, tab),
    h(
      "div.page",
      { key: id, class: tab === "forks" && "filling" },
      head(sandbox, tab),
      linkRow("tabs", "Sandbox", tabs),
      h("section.panel", { key: tab }, panel(sandbox)),
    ),
  );
  return { title, content };
}
