// All of the team's sandboxes: filtered, sorted, and in groups or as the tree of forks.

import { address, option, setOptions, withOptions } from "../core/address.js";
import { h } from "../core/dom.js";
import { count, counted } from "../core/format.js";
import { memoized, thenRedraw } from "../core/live.js";
import {
  OWN_FIELDS,
  fieldNamed,
  labelField,
  newestFirst,
  sortedBy,
  surveyLabels,
  usualScore,
} from "../data/fields.js";
import { exactLabels, labelTerm, matches, parseTerms } from "../data/filter.js";
import { groupedRows, groupsOf, sandboxRow, treeRows } from "../data/rows.js";
import { MAX_SANDBOXES, allSandboxes, findSandbox, watchSandboxes } from "../data/sandboxes.js";
import {
  button,
  emptyState,
  iconButton,
  linkRow,
  loaded,
  notice,
  searchBox,
  select,
  unreachableNotice,
} from "../parts/controls.js";
import { sandboxTable } from "../parts/sandbox-table.js";
import { selectionBar, tableState } from "../parts/selection.js";

const STATES = { "": "All", running: "Running", paused: "Paused", ended: "Ended" };
const USUAL_GROUP = "run";
const MAX_LABEL_CHOICES = 200;
const MAX_FILTER_LENGTH = 500;
const EXAMPLE = `Sandbox.create(metadata={"run": "42"})`;

/** Applies the address's options to the sandboxes. Without any, it goes by the usual labels. */
function arrange(all, isTree) {
  const terms = parseTerms(option("q") ?? "");
  const matching = all.filter((each) => matches(each, terms));
  const byState = Map.groupBy(matching, (each) => each.state);
  const shown = option("state") ? (byState.get(option("state")) ?? []) : matching;
  const survey = surveyLabels(matching);

  const chosenSort = fieldNamed(option("sort"));
  const sortedLabel = survey.find((label) => label.key === chosenSort?.label);
  const scoreLabel = usualScore(survey) ?? (sortedLabel?.isNumeric ? sortedLabel : undefined);
  const sort = chosenSort ?? (scoreLabel ? labelField(scoreLabel.key) : fieldNamed("started"));
  const isDescending = option("order") !== "asc";
  const sandboxes = sortedBy(newestFirst(shown), sort.of, isDescending);

  const usualGroup = survey.some(({ key }) => key === USUAL_GROUP) && labelField(USUAL_GROUP);
  const group = isTree ? null : option("group") ? fieldNamed(option("group")) : usualGroup;
  const table = { sandboxes, survey, scoreLabel, sort, isDescending, group };
  const groups = group && groupsOf(sandboxes, group, scoreLabel, groupOrder(chosenSort, table));
  return { ...table, groups, byState, total: matching.length };
}

function groupOrder(chosenSort, { scoreLabel, sort, isDescending }) {
  if (!chosenSort) {
    const newest = ({ members }) => members.reduce((a, b) => Math.max(a, b.startedAt), 0);
    return { of: newest, isDescending: true };
  }
  const isByScore = scoreLabel && scoreLabel.key === sort.label;
  return { of: (group) => (isByScore ? group.mean : sort.of(group.members[0])), isDescending };
}

function rowsOf({ sandboxes, groups }, isTree, collapsed) {
  if (isTree) return treeRows(sandboxes, findSandbox, collapsed);
  return groups ? groupedRows(groups, collapsed) : sandboxes.map(sandboxRow);
}

function fieldChoices(survey, current, ownNames) {
  const labels = survey.slice(0, MAX_LABEL_CHOICES).map(({ key }) => labelField(key));
  const isListed = labels.some(({ name }) => name === current?.name);
  if (current?.label !== undefined && !isListed) labels.push(current);
  return [
    { title: "Labels", choices: labels.map(({ name, title }) => [name, title]) },
    { title: "Fields", choices: ownNames.map((name) => [name, OWN_FIELDS.get(name).title]) },
  ];
}

function toolbar({ survey, sort, isDescending, group, groups, byState, total }, isTree, state) {
  const fields = [...OWN_FIELDS.keys()];
  const groupChoices = fieldChoices(
    survey,
    group || null,
    fields.filter((x) => x !== "started"),
  );
  const stateLinks = Object.entries(STATES).map(([name, text]) => ({
    text,
    href: withOptions({ state: name }),
    isCurrent: name === (option("state") ?? ""),
    count: count(name ? (byState.get(name)?.length ?? 0) : total),
  }));
  const isFolded = groups?.length && groups.every(({ key }) => state.collapsed.has(key));
  const foldAll = thenRedraw(() => {
    state.collapsed = new Set(isFolded ? [] : groups.map(({ key }) => key));
  });
  return h(
    "div.toolbar",
    searchBox("Filter", "Filter: run=42 reward<0.5", option("q") ?? "", (q) => setOptions({ q })),
    linkRow("segments", "State", stateLinks),
    h("span.spacer"),
    groups?.length > 1 && button(isFolded ? "Unfold all" : "Fold all", foldAll, { class: "quiet" }),
    !isTree &&
      select("Group", group ? group.name : "none", [["none", "None"], ...groupChoices], (name) =>
        setOptions({ group: name }),
      ),
    h(
      "span.joined",
      select("Sort", sort.name, fieldChoices(survey, sort, fields), (name) =>
        setOptions({ sort: name }),
      ),
      iconButton(isDescending ? "down" : "up", "Reverse the order", () => sortBy(sort.name, sort)),
    ),
  );
}

function sortBy(name, current) {
  const isReversal = name === current.name && option("order") !== "asc";
  setOptions({ sort: name, order: isReversal ? "asc" : "" });
}

function addressOfGroup(group, value) {
  if (group.label === undefined || !(value?.length <= MAX_FILTER_LENGTH)) return null;
  const [term, filter] = [labelTerm(group.label, value), option("q") ?? ""];
  return filter.endsWith(term) ? null : withOptions({ q: `${filter} ${term}`.trim() });
}

function nothingToShow() {
  if (option("q") || option("state")) {
    const all = withOptions({ q: "", state: "" });
    return emptyState("No sandbox matches", h("a.button", { href: all }, "Clear the filters"));
  }
  return emptyState(
    "No sandboxes yet",
    h("p", "They appear here as they start, and stay for an hour after they end."),
    h("pre.example", EXAMPLE),
  );
}

function summary(list, { total, groups }) {
  if (!list.value) return list.error ? "" : total ? `Loading… ${count(total)} so far` : "Loading…";
  const inGroups = groups?.length ? ` in ${counted(groups.length, "group")}` : "";
  return counted(total, "sandbox", "sandboxes") + inGroups;
}

export function runsView(isTree) {
  const list = watchSandboxes(exactLabels(parseTerms(option("q") ?? "")));
  const state = tableState("runs");
  const all = allSandboxes();
  const arranged = memoized("runs", [all, location.href], () => arrange(all, isTree));
  const rows = memoized("rows", [arranged, state.collapsed], () =>
    rowsOf(arranged, isTree, state.collapsed),
  );
  const layouts = [
    { text: "Table", href: address([]) + location.search, isCurrent: !isTree },
    { text: "Tree", href: address(["tree"]) + location.search, isCurrent: isTree },
  ];
  const table = {
    ...arranged,
    ...state,
    rows,
    name: location.pathname + location.search,
    onSort: (name) => sortBy(name, arranged.sort),
    addressOfGroup: (value) => addressOfGroup(arranged.group, value),
  };
  const content = h(
    "div.page.filling",
    h(
      "header.page-head",
      h("h1", "Runs"),
      h("span.muted", summary(list, arranged)),
      h("span.spacer"),
      linkRow("segments", "Layout", layouts),
    ),
    toolbar(arranged, isTree, state),
    unreachableNotice(list.value?.unreachable),
    list.value?.isCut &&
      notice(
        "",
        `These are the newest ${count(MAX_SANDBOXES)}. Filter by key=value to see others.`,
      ),
    rows.length ? sandboxTable(table) : loaded(list, "the sandboxes", nothingToShow),
    selectionBar(arranged.sandboxes, state.selected),
  );
  return { title: "Runs", content };
}
