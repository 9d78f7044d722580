// A scrolling list of rows of one height. Only the rows in sight are in the DOM, so its cost does
// not depend on their number.

import { h } from "../core/dom.js";
import { drawNow, redraw, remember } from "../core/live.js";

const ROW_HEIGHT = 34; // As --row in tokens.css.
const ROWS_BEYOND_SIGHT = 8;
const STEPS = new Map([
  ["ArrowDown", 1],
  ["j", 1],
  ["ArrowUp", -1],
  ["k", -1],
  ["PageDown", 20],
  ["PageUp", -20],
  ["End", Infinity],
  ["Home", -Infinity],
]);

const stateShownIn = new WeakMap(); // One scroller shows one list after another.

const indexOf = (rows, key) => (key === null ? -1 : rows.findIndex((row) => row.key === key));

/** When rows come or go above those in sight, scrolls by as much, so that nothing seems to move. */
function keepPlace(state, rows) {
  const before = Math.floor(state.top / ROW_HEIGHT);
  if (state.top > 0 && rows !== state.rows && state.rows[before]) {
    const now = indexOf(rows, state.rows[before].key);
    if (now >= 0 && now !== before) {
      state.top += (now - before) * ROW_HEIGHT;
      state.mustScroll = true;
    }
  }
  state.rows = rows;
}

function focusRow(state, index, scroller) {
  const top = index * ROW_HEIGHT;
  const lowest = top + 2 * ROW_HEIGHT - scroller.clientHeight; // The head takes one row.
  state.top = Math.min(top, Math.max(scroller.scrollTop, lowest));
  state.focusedKey = state.rows[index].key;
  state.mustScroll = state.mustFocus = true;
  drawNow();
}

function handleKey(state, event) {
  const step = STEPS.get(event.key);
  if (!step || !state.rows.length || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  const from = indexOf(state.rows, state.focusedKey);
  focusRow(state, Math.min(Math.max(from + step, 0), state.rows.length - 1), event.currentTarget);
}

function settle(state, scroller) {
  if (state.mustScroll || stateShownIn.get(scroller) !== state) scroller.scrollTop = state.top;
  if (state.mustFocus) {
    scroller.querySelector("[data-current] .primary")?.focus({ preventScroll: true });
  }
  stateShownIn.set(scroller, state);
  Object.assign(state, { scroller, mustScroll: false, mustFocus: false });
}

/**
 * `rows` each have a `key`. `describe(row)` gives `{cells, props}`, where the element with the
 * class `primary` takes the focus. `name` tells this list's scroll position from others'.
 */
export function longList({ name, label, head, rows, describe }) {
  const state = remember(`list ${name}`, () => ({ top: 0, rows: [], focusedKey: null }));
  const isShown = state.scroller?.isConnected && stateShownIn.get(state.scroller) === state;
  if (isShown && !state.mustScroll) state.top = state.scroller.scrollTop;
  keepPlace(state, rows);
  const first = Math.max(Math.floor(state.top / ROW_HEIGHT) - ROWS_BEYOND_SIGHT, 0);
  const end = first + Math.ceil(innerHeight / ROW_HEIGHT) + 2 * ROWS_BEYOND_SIGHT;
  const indexes = new Set(rows.slice(first, end).map((_, offset) => first + offset));
  const focused = indexOf(rows, state.focusedKey);
  if (focused >= 0) indexes.add(focused); // Out of sight, it must still hold the focus.

  function rowAt(index) {
    const { key } = rows[index];
    const { cells, props } = describe(rows[index]);
    const own = {
      key,
      role: "row",
      "aria-rowindex": index + 2,
      "data-current": index === focused,
      style: { top: `${index * ROW_HEIGHT}px` },
      onfocusin: () => (state.focusedKey = key),
    };
    return h("div.row", { ...props, ...own }, cells);
  }

  return h(
    "div.long-list",
    {
      role: "table",
      "aria-label": label,
      "aria-rowcount": rows.length + 1,
      tabindex: 0,
      onscroll: redraw,
      onkeydown: (event) => handleKey(state, event),
      after: (scroller) => settle(state, scroller),
    },
    h("div.row.head", { role: "row", "aria-rowindex": 1 }, head),
    h(
      "div.rows",
      { role: "rowgroup", style: { height: `${rows.length * ROW_HEIGHT}px` } },
      [...indexes].sort((a, b) => a - b).map(rowAt),
    ),
  );
}
