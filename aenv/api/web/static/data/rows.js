// Arranges sandboxes as the rows of a table: in groups, or as the tree of their forks.

import { numbersOf, sortedBy } from "./fields.js";

const MAX_DRAWN_DEPTH = 8;

function summarize(members, score) {
  const numbers = score ? numbersOf(members, score.key) : [];
  const mean = numbers.length ? numbers.reduce((a, b) => a + b / numbers.length, 0) : undefined;
  return { numbers, mean };
}

export const sandboxRow = (sandbox) => ({ key: sandbox.id, sandbox });

/** `order` sorts the groups, and has `of(group)` and `isDescending`. */
export function groupsOf(sandboxes, field, score, order) {
  const groups = [...Map.groupBy(sandboxes, field.of)].map(([value, members]) => ({
    key: `group ${field.name} ${JSON.stringify(value)}`,
    value,
    members,
    ...summarize(members, score),
  }));
  const placeOf = (group) => (group.value === undefined ? undefined : order.of(group));
  return sortedBy(groups, placeOf, order.isDescending);
}

export const groupedRows = (groups, collapsed) =>
  groups.flatMap((group) => [
    { key: group.key, group },
    ...(collapsed.has(group.key) ? [] : group.members.map(sandboxRow)),
  ]);

/**
 * Puts each of `sandboxes` under its ancestors, which `find(id)` gives even if they were filtered
 * out. A row's `lines` say, for each level above it, whether a later sibling follows there.
 */
export function treeRows(sandboxes, find, collapsed) {
  const nodes = new Map(sandboxes.map((each) => [each.id, { ...sandboxRow(each), children: [] }]));
  const roots = [];
  for (const node of nodes.values()) {
    // It also visits the ancestors that it adds.
    const parent = node.sandbox?.parent;
    if (parent && !nodes.has(parent)) {
      nodes.set(parent, { key: parent, sandbox: find(parent), children: [], isContext: true });
    }
    (parent ? nodes.get(parent).children : roots).push(node);
  }
  const rows = [];
  // Not recursive, since a search can fork thousands deep.
  const pending = roots.map((node) => ({ ...node, depth: 0, lines: [] })).reverse();
  while (pending.length) {
    const row = pending.pop();
    rows.push(row);
    if (collapsed.has(row.key)) continue;
    row.children.toReversed().forEach((child, fromEnd) => {
      const lines = [...row.lines.slice(1 - MAX_DRAWN_DEPTH), fromEnd > 0];
      pending.push({ ...child, depth: row.depth + 1, lines });
    });
  }
  return rows;
}

/** The sandboxes that share their oldest known ancestor with one. */
export function familyOf(sandbox, all, find) {
  let root = sandbox.id;
  while (find(root)?.parent) root = find(root).parent;
  const children = Map.groupBy(all, (each) => each.parent);
  const ids = [root];
  for (const id of ids) for (const child of children.get(id) ?? []) ids.push(child.id);
  return ids.map(find).filter(Boolean);
}
