// One folder of a volume. A listing runs in a guest, so it is read only when it is asked for.

import { option } from "../core/address.js";
import { h } from "../core/dom.js";
import { bytes, count } from "../core/format.js";
import { watch } from "../core/live.js";
import { oneLine } from "../core/text.js";
import { get, path } from "../data/api.js";
import {
  breadcrumb,
  button,
  emptyState,
  loaded,
  none,
  notice,
  table,
  timeAgo,
} from "./controls.js";
import { icon } from "./icons.js";
import { volumeAddress } from "./volume-parts.js";

const MAX_ENTRIES = 1000;

const isFolder = (entry) => entry.type === "directory";

const foldersFirst = (a, b) => isFolder(b) - isFolder(a) || (a.name < b.name ? -1 : 1);

const folderAddress = (id, names) => volumeAddress(id, "files", { path: names.join("/") });

function entryRow(id, names, entry) {
  const name = oneLine(entry.name, 255);
  return {
    key: entry.name,
    cells: [
      h(
        "span.inline",
        icon(isFolder(entry) ? "folder" : "file"),
        isFolder(entry)
          ? h("a.text", { href: folderAddress(id, [...names, entry.name]) }, name)
          : h("span.text", { title: name }, name),
        entry.target && h("span.text.faint", `→ ${oneLine(entry.target)}`),
      ),
      entry.type === "file" ? bytes(entry.size) : none(),
      h("code", entry.mode.toString(8).padStart(3, "0")),
      `${entry.uid}:${entry.gid}`,
      timeAgo(entry.mtime),
    ],
  };
}

async function readFolder(id, folder, signal) {
  const entries = await get(path`/volumecontent/${id}/dir`, { path: folder }, signal);
  return { total: entries.length, entries: entries.sort(foldersFirst).slice(0, MAX_ENTRIES) };
}

export function filesPanel({ volumeID: id, name }) {
  const names = (option("path") ?? "").split("/").filter(Boolean);
  const folder = `/${names.join("/")}`;
  const listing = watch(`folder ${id} ${folder}`, (signal) => readFolder(id, folder, signal));
  const trail = [name, ...names].map((each) => oneLine(each, 40));
  return [
    h(
      "nav.page-head",
      { "aria-label": "Folder" },
      trail.slice(0, -1).map((x, depth) => breadcrumb(x, folderAddress(id, names.slice(0, depth)))),
      h("h2.text", trail.at(-1)),
      h("span.spacer"),
      button("Refresh", () => listing.refresh(), {
        icon: "refresh",
        "aria-disabled": listing.isLoading,
      }),
    ),
    listing.value && listing.error && notice("bad", oneLine(listing.error.message, 1000)),
    loaded(listing, "the folder", ({ entries, total }) => [
      total > entries.length &&
        notice("", `These are the first ${count(entries.length)} of ${count(total)} entries.`),
      total
        ? table(
            "Files",
            ["Name", "Size", "Mode", "Owner", "Modified"],
            entries.map((entry) => entryRow(id, names, entry)),
          )
        : emptyState("This folder is empty"),
    ]),
  ];
}
