// Keys that work on every view. A list handles its own once it has the focus.

import { address, go } from "../core/address.js";
import { h } from "../core/dom.js";
import { session } from "../data/session.js";
import { showDialog } from "./overlays.js";

const HELP = [
  ["/", "Filter"],
  ["j k", "Next and previous row, or sibling"],
  ["x", "Select the row"],
  ["Enter", "Open the row"],
  ["[ ]", "Previous and next tab"],
  ["r t v n", "Go to runs, templates, volumes or nodes"],
  ["?", "Show these keys"],
];

const find = (selector) => document.querySelector(selector);

export const showShortcuts = () =>
  showDialog({
    title: "Keyboard",
    content: h(
      "dl.shortcuts",
      HELP.map(([keys, meaning]) => [
        h(
          "dt",
          keys.split(" ").map((key) => h("kbd", key)),
        ),
        h("dd", meaning),
      ]),
    ),
  });

/** Follows the link that is `step` away from the current one. */
function followNeighbour(selector, step) {
  const links = [...document.querySelectorAll(selector)];
  const link = links[links.findIndex((each) => each.hasAttribute("aria-current")) + step];
  link?.focus();
  link?.click();
}

function move(step) {
  const row = find(".long-list [data-current] .primary") ?? find(".long-list .rows .primary");
  if (row) row.focus();
  else followNeighbour(".sibling", step);
}

const ACTIONS = new Map([
  ["/", () => find("input[type=search]")?.focus()],
  ["j", () => move(1)],
  ["k", () => move(-1)],
  ["x", () => document.activeElement.closest(".row")?.querySelector("input")?.click()],
  ["[", () => followNeighbour(".tabs a", -1)],
  ["]", () => followNeighbour(".tabs a", 1)],
  ["r", () => go(address([]))],
  ["t", () => go(address(["templates"]))],
  ["v", () => go(address(["volumes"]))],
  ["n", () => session.identity.administrator && go(address(["nodes"]))],
  ["?", showShortcuts],
]);

export function listenForShortcuts() {
  addEventListener("keydown", (event) => {
    const isTyping = event.target.closest("input:not([type=checkbox]), select, dialog");
    if (isTyping && event.key === "Escape" && !find("dialog")) event.target.blur();
    const isTaken =
      isTyping || event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey;
    if (isTaken || !session.identity || !ACTIONS.has(event.key)) return;
    event.preventDefault();
    ACTIONS.get(event.key)();
  });
}
