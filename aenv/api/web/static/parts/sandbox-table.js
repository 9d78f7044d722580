// The table of sandboxes, whose rows are groups, sandboxes, or sandboxes in the tree of forks.

import { go } from "../core/address.js";
import { h } from "../core/dom.js";
import { count, number, shortId } from "../core/format.js";
import { thenRedraw } from "../core/live.js";
import { oneLine } from "../core/text.js";
import { fieldNamed, labelField } from "../data/fields.js";
import { status, timeAgo } from "./controls.js";
import { icon } from "./icons.js";
import { longList } from "./long-list.js";
import {
  histogram,
  labelValue,
  sandboxAddress,
  sandboxLink,
  score,
  stateOf,
} from "./sandbox-parts.js";

const MAX_LABEL_COLUMNS = 5;
const STATE_TONES = { running: "good", paused: "paused", ended: "ended" };

const ownColumn = (name, kind, show) => ({ ...fieldNamed(name), kind, show });

function labelColumn(label, isSortedBy) {
  const field = labelField(label.key);
  const characters = Math.min(Math.max(label.width, label.key.length + 2, 6), 36);
  return {
    ...field,
    kind: isSortedBy ? "label" : "label optional",
    style: { "--characters": characters },
    show: (sandbox) => labelValue(field.of(sandbox)),
  };
}

/** The columns after the id: the score, and the labels that tell the most sandboxes apart. */
function columnsOf({ survey, scoreLabel, sort, group }) {
  const priority = (label) => (label.key === sort?.label ? 2 : label.varies ? 1 : 0);
  const labels = survey
    .filter((label) => label !== scoreLabel && label.key !== group?.label)
    // The client's own labels are random ids.
    .filter((label) => !label.key.startsWith("aenv.") || label.key === sort?.label)
    .sort((a, b) => priority(b) - priority(a))
    .slice(0, MAX_LABEL_COLUMNS);
  return [
    ownColumn("state", "state", stateOf),
    scoreLabel && {
      ...labelField(scoreLabel.key),
      kind: "scored",
      show: (sandbox) => score(sandbox.labels.get(scoreLabel.key), scoreLabel),
    },
    ...survey
      .filter((label) => labels.includes(label))
      .map((label) => labelColumn(label, !scoreLabel && label === labels[0])),
    { name: "", kind: "filler", show: () => null },
    ownColumn("template", "template optional", (sandbox) => labelValue(sandbox.template)),
    ownColumn("started", "started optional", (sandbox) => timeAgo(sandbox.startedAt)),
  ].filter(Boolean);
}

const cell = (kind, content, props = {}) =>
  h("div.cell", { role: "cell", class: kind, ...props }, content);

function headCell({ name, title, kind, style }, { sort, isDescending, onSort }) {
  const isSorted = name === sort?.name;
  const text = h("span.text", title);
  const arrow = isSorted && icon(isDescending ? "down" : "up");
  return cell(
    kind,
    onSort && name ? h("button", { onclick: () => onSort(name) }, text, arrow) : text,
    {
      role: "columnheader",
      style,
      "aria-sort": isSorted ? (isDescending ? "descending" : "ascending") : null,
    },
  );
}

function checkbox(label, sandboxes, selected) {
  const chosen = sandboxes.filter(({ id }) => selected.has(id)).length;
  const isAll = chosen > 0 && chosen === sandboxes.length;
  const onchange = thenRedraw(() => {
    for (const { id } of sandboxes) isAll ? selected.delete(id) : selected.add(id);
  });
  const props = { type: "checkbox", checked: isAll, indeterminate: chosen > 0 && !isAll, onchange };
  return cell("pick", h("label", h("input", { ...props, "aria-label": label })));
}

const expander = (key, { onToggle, collapsed }, props, ...content) =>
  h(
    "button.expander",
    { ...props, "aria-expanded": !collapsed.has(key), onclick: () => onToggle(key) },
    icon("chevron"),
    content,
  );

function groupSummary({ members, numbers, mean }, scoreLabel) {
  const inState = Map.groupBy(members, (each) => each.state);
  return [
    numbers.length > 0 &&
      h(
        "span.mean",
        { title: `${count(numbers.length)} of ${count(members.length)} have a number` },
        h("span.text.muted", `mean ${oneLine(scoreLabel.key, 20)}`),
        h("b", number(mean)),
        histogram(numbers, scoreLabel),
      ),
    h(
      "span.tally.optional",
      Object.entries(STATE_TONES).map(
        ([state, tone]) =>
          inState.has(state) && status(`${count(inState.get(state).length)} ${state}`, tone),
      ),
    ),
  ];
}

function groupRow({ group }, table) {
  const { value, members, key } = group;
  const title = value === undefined ? "(none)" : oneLine(value);
  const narrowed = table.addressOfGroup(value);
  const name = expander(
    key,
    table,
    { class: "primary" },
    h("span.text.muted", table.group.title),
    h("b.text", title),
    h("span.count", count(members.length)),
  );
  const only = narrowed && h("a.only.optional", { href: narrowed }, icon("filter"), "Only this");
  return {
    props: { class: "group" },
    cells: [
      checkbox(`Select ${title}`, members, table.selected),
      cell("summary", [name, groupSummary(group, table.scoreLabel), only]),
    ],
  };
}

function branches(row, table) {
  const lines = row.lines.map((goesOn, level) => {
    const isOwn = level === row.lines.length - 1;
    return h("span.branch", { class: `${isOwn ? "joins" : ""} ${goesOn ? "goes-on" : ""}` });
  });
  const label = `Forks of ${shortId(row.key)}`;
  return [
    lines,
    row.children.length ? expander(row.key, table, { "aria-label": label }) : h("span.leaf"),
  ];
}

function sandboxRow(row, table, columns) {
  const { key: id, sandbox } = row;
  const name = cell("name", [
    row.lines && branches(row, table),
    sandboxLink(id, { class: "primary" }),
    row.children?.length > 0 && h("span.count", count(row.children.length)),
    row.depth > row.lines?.length && h("span.count", `depth ${count(row.depth)}`),
  ]);
  const onclick = (event) => {
    const isSelectingText = !getSelection().isCollapsed;
    if (!isSelectingText && !event.target.closest("a, button, label")) go(sandboxAddress(id));
  };
  const classes = [
    row.isContext && "context",
    (table.selected.has(id) || id === table.currentId) && "selected",
  ];
  return {
    props: { class: classes.filter(Boolean).join(" "), onclick },
    cells: sandbox
      ? [
          checkbox(`Select ${shortId(id)}`, [sandbox], table.selected),
          name,
          columns.map(({ kind, style, show }) => cell(kind, show(sandbox), { style })),
        ]
      : [cell("pick"), name, cell("state", h("span.faint", "Not listed"))],
  };
}

/**
 * `table` has the `rows` of its `sandboxes` and their `survey`, the sets `selected` and
 * `collapsed`, and the optional `scoreLabel`, `group`, `sort` and `currentId`.
 */
export function sandboxTable(table) {
  const { name, rows, sandboxes, selected } = table;
  const columns = columnsOf(table);
  const levels = rows.reduce(
    (most, row) => Math.max(most, row.lines ? row.lines.length + 2 : 0),
    0,
  );
  const head = [
    checkbox("Select all", sandboxes, selected),
    headCell({ title: "Sandbox", kind: "name", name: "" }, table),
    columns.map((column) => headCell(column, table)),
  ];
  const describe = (row) => (row.group ? groupRow(row, table) : sandboxRow(row, table, columns));
  return h(
    "div.sandbox-table",
    { style: { "--levels": levels } },
    longList({ name, label: "Sandboxes", head, rows, describe }),
  );
}
