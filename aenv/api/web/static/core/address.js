// The address bar holds the view and its options, so that each can be linked to.

import { drawNow, redraw } from "./live.js";

const BASE = "/ui";

function decode(segment) {
  try {
    return decodeURIComponent(segment);
  } catch {
    return segment;
  }
}

export const segments = () =>
  location.pathname.slice(BASE.length).split("/").filter(Boolean).map(decode);

export const option = (name) => new URLSearchParams(location.search).get(name);

function search(options) {
  const given = Object.entries(options).filter(([, value]) => value);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

/** `address(["sandboxes", id], {q: "run=42"})`. Empty options are left out. */
export const address = (parts, options = {}) =>
  [BASE, ...parts.map(encodeURIComponent)].join("/") + search(options);

/** The present address with some options changed. */
export const withOptions = (changes) =>
  location.pathname +
  search({ ...Object.fromEntries(new URLSearchParams(location.search)), ...changes });

export function go(target) {
  history.pushState(null, "", target);
  drawNow();
}

export function setOptions(changes) {
  history.replaceState(null, "", withOptions(changes));
  redraw();
}

export function followLinks() {
  addEventListener("popstate", redraw);
  addEventListener("click", (event) => {
    const link = event.target.closest(`a[href^="${BASE}"]`);
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    go(link.href);
  });
}
