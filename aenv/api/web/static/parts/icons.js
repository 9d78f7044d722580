// Line icons on a grid of 16.

import { h } from "../core/dom.js";

const PATHS = {
  alert: "M8 2 14.5 13.5h-13zM8 6.5v3M8 11.5v.01",
  check: "m3 8.5 3.2 3L13 4.5",
  chevron: "m6 4 4 4-4 4",
  close: "m4 4 8 8M12 4l-8 8",
  compare: "M2.5 3h4.25v10H2.5zM9.25 3h4.25v10H9.25z",
  copy: "M5.5 5.5h8v8h-8zM10.5 3V2.5h-8v8H3",
  down: "M8 3v10M4 9l4 4 4-4",
  file: "M4 2h5l3 3v9H4zM9 2v3h3",
  filter: "M2.5 4h11M4.5 8h7M6.5 12h3",
  folder: "M2 3.5h4l1.5 2H14v7H2z",
  fork: "M2 8h3c3 0 3-4 6-4h3M5 8c3 0 3 4 6 4h3",
  keyboard: "M1.5 4h13v8h-13zM4.5 7v.01M7 7v.01M9.2 7v.01M11.5 7v.01M5.5 9.5h5",
  kill: "M4 4h8v8H4z",
  pause: "M5.5 3.5v9M10.5 3.5v9",
  refresh: "M13 8a5 5 0 1 1-1.6-3.7M12 2v2.8H9.2",
  resume: "M5 3.2v9.6L12.5 8z",
  search: "M7 2.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9M10.3 10.3l3.2 3.2",
  signOut: "M6.5 2.5h-4v11h4M6.5 8H14M11 5l3 3-3 3",
  theme: "M13.5 9.5a5.7 5.7 0 1 1-7-7 4.9 4.9 0 0 0 7 7",
  trash: "M2.5 4.5h11M6 4.5v-2h4v2M4 4.5l.6 9h6.8l.6-9",
  up: "M8 13V3M4 7l4-4 4 4",
};

export const icon = (name) =>
  h(
    "svg.icon",
    { class: `icon-${name}`, viewBox: "0 0 16 16", "aria-hidden": true },
    h("path", { d: PATHS[name] }),
  );

export const logo = () => h("img.logo", { src: "/ui/static/icon.svg", alt: "" });
