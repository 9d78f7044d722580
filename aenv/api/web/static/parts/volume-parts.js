// How a volume and its mounts look, wherever they appear.

import { address } from "../core/address.js";
import { h } from "../core/dom.js";
import { oneLine } from "../core/text.js";
import { badge } from "./controls.js";

/** For each mode of a mount: its title and its meaning. */
const MODES = new Map([
  ["rw", ["writable", "What the sandbox writes becomes the volume's next version."]],
  ["ro", ["read-only", "The sandbox cannot write to it."]],
  ["private", ["private", "What the sandbox writes never reaches the volume."]],
]);

export const volumeAddress = (id, tab, options) =>
  address(["volumes", id, ...(tab ? [tab] : [])], options);

function mountChip({ volumeID, name, version, path, mode }) {
  const [title, meaning] = MODES.get(mode) ?? [mode];
  return h(
    "a.chip.mount",
    { key: path, href: volumeAddress(volumeID), title: oneLine(path, 2000) },
    h("b.text", `${oneLine(name, 60)}@${version}`),
    h("span.text", oneLine(path)),
    badge(title, mode === "rw" ? "warn" : "", meaning),
  );
}

/** A sandbox's mounts, each with the version that it began with. */
export const mountChips = (mounts = []) =>
  mounts.length > 0 &&
  h(
    "div.chips",
    { role: "group", "aria-label": "Volumes" },
    h("span.faint", "Volumes"),
    mounts.map(mountChip),
  );
