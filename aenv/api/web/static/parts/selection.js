// What is selected and folded in a table of sandboxes, and the bar of actions on the selection.

import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { redraw, remember, thenRedraw } from "../core/live.js";
import { actionButtons } from "./actions.js";
import { iconButton, toggle } from "./controls.js";
import { icon } from "./icons.js";
import { compareAddress } from "./sandbox-parts.js";

/** `collapsed` is replaced at each change, so that what is computed from it can be kept. */
export function tableState(name) {
  const state = remember(`table ${name}`, () => ({
    selected: new Set(),
    collapsed: new Set(),
    onToggle(key) {
      toggle((state.collapsed = new Set(state.collapsed)), key);
      redraw();
    },
  }));
  return state;
}

/** It acts only on what is both selected and `shown`, never on what a filter has hidden since. */
export function selectionBar(shown, selected) {
  const chosen = selected.size ? shown.filter(({ id }) => selected.has(id)) : [];
  const comparison = chosen.length === 2 && compareAddress(chosen[0].id, chosen[1].id);
  return (
    chosen.length > 0 &&
    h(
      "div.selection",
      { role: "toolbar", "aria-label": "Selection" },
      h("b", `${count(chosen.length)} selected`),
      comparison && h("a.button.primary", { href: comparison }, icon("compare"), "Compare"),
      actionButtons(chosen),
      iconButton(
        "close",
        "Clear the selection",
        thenRedraw(() => selected.clear()),
      ),
    )
  );
}
