// The team's volumes, and one volume with its versions and files.

import { address, go, option, setOptions } from "../core/address.js";
import { h } from "../core/dom.js";
import { MIB, bytes, count, counted } from "../core/format.js";
import { refreshPolled, watch } from "../core/live.js";
import { oneLine } from "../core/text.js";
import { get, orMissing, path, request } from "../data/api.js";
import { mayWrite } from "../data/session.js";
import {
  badge,
  breadcrumb,
  button,
  emptyState,
  facts,
  linkRow,
  loaded,
  none,
  notice,
  searchBox,
  table,
  timeAgo,
} from "../parts/controls.js";
import { showDialog, showMessage } from "../parts/overlays.js";
import { sandboxLink } from "../parts/sandbox-parts.js";
import { filesPanel } from "../parts/volume-files.js";
import { volumeAddress } from "../parts/volume-parts.js";

const LIST_INTERVAL = 10_000;
const VOLUME_INTERVAL = 3000;
const MAX_ROWS = 500;
const TABS = new Map([
  ["", ["Versions", versionsPanel]],
  ["files", ["Files", filesPanel]],
]);

const NO_VOLUMES = emptyState(
  "No volumes yet",
  h("p", h("code", "aenv volume create NAME"), " makes one, for data that outlives a sandbox."),
);
const NOT_FOUND = emptyState(
  "No such volume",
  h("p", "It was deleted, belongs to another team, or never was."),
  h("a.button", { href: address(["volumes"]) }, "See all volumes"),
);

const volumeRow = (volume) => ({
  key: volume.volumeID,
  cells: [
    h("a.text", { href: volumeAddress(volume.volumeID) }, oneLine(volume.name)),
    bytes(volume.sizeMB * MIB),
    bytes(volume.storedBytes),
    volume.version,
    volume.holderID ? sandboxLink(volume.holderID) : none(),
    timeAgo(volume.createdAt),
  ],
});

function volumeTable(volumes) {
  if (!volumes.length) return NO_VOLUMES;
  const found = volumes.filter((each) => each.name.includes(option("q") ?? ""));
  if (!found.length) return emptyState("No volume matches");
  const shown = found.sort((a, b) => (a.name < b.name ? -1 : 1)).slice(0, MAX_ROWS);
  const titles = ["Volume", "Size", "Stored", "Version", "Writer", "Created"];
  return [
    found.length > shown.length &&
      notice("", `These are the first ${MAX_ROWS} of ${count(found.length)}. Filter for others.`),
    table("Volumes", titles, shown.map(volumeRow)),
  ];
}

export function volumesView() {
  const volumes = watch("volumes", (signal) => get("/volumes", {}, signal), LIST_INTERVAL);
  const content = h(
    "div.page.reading",
    { key: "volumes" },
    h(
      "header.page-head",
      h("h1", "Volumes"),
      volumes.value?.length > 0 && h("span.muted", counted(volumes.value.length, "volume")),
      h("span.spacer"),
      searchBox("Filter", "Filter by name", option("q") ?? "", (q) => setOptions({ q })),
    ),
    loaded(volumes, "the volumes", volumeTable),
  );
  return { title: "Volumes", content };
}

function versionsPanel({ volumeID: id, version: newest }) {
  const load = (signal) => get(path`/volumes/${id}/versions`, {}, signal);
  const row = ({ version, name, sizeMB, sandboxID, createdAt }) => ({
    key: version,
    cells: [
      h(
        "span.inline",
        h("span", version),
        name && h("span.text.muted", oneLine(name)),
        version === newest && badge("newest"),
      ),
      bytes(sizeMB * MIB),
      sandboxID ? sandboxLink(sandboxID) : none(),
      timeAgo(createdAt),
    ],
  });
  return loaded(watch(`versions ${id}`, load, VOLUME_INTERVAL), "the versions", (versions) =>
    table("Versions", ["Version", "Size", "Written by", "Committed"], versions.map(row)),
  );
}

async function remove({ volumeID, name }) {
  try {
    await request("DELETE", path`/volumes/${volumeID}`);
  } catch (error) {
    return showMessage(`Could not delete ${name}: ${error.message}`, { isError: true });
  }
  go(address(["volumes"]));
  refreshPolled();
  showMessage(`Deleted volume ${name}.`);
}

const askToDelete = (volume) =>
  showDialog({
    title: `Delete volume ${oneLine(volume.name, 30)}?`,
    content: [
      h(
        "p",
        "All its versions are lost, and this cannot be undone. ",
        "Sandboxes and snapshots keep what they have mounted.",
      ),
      volume.holderID && notice("warn", "Its writer goes on with a private copy."),
    ],
    confirm: "Delete",
    isDangerous: true,
    onConfirm: () => remove(volume),
  });

function volumePage(volume, tab) {
  const tabs = [...TABS].map(([name, [text]]) => ({
    text,
    href: volumeAddress(volume.volumeID, name),
    isCurrent: name === tab,
  }));
  const [, panel] = TABS.get(tab);
  return [
    h(
      "header.page-head",
      breadcrumb("Volumes", address(["volumes"])),
      h("h1.text", oneLine(volume.name)),
      h("span.spacer"),
      mayWrite() && button("Delete", () => askToDelete(volume), { icon: "trash" }),
    ),
    facts([
      ["Id", h("code", volume.volumeID)],
      ["Size", bytes(volume.sizeMB * MIB)],
      ["Stored", bytes(volume.storedBytes)],
      ["Writer", volume.holderID && sandboxLink(volume.holderID)],
      ["Created", timeAgo(volume.createdAt)],
      ["Updated", timeAgo(volume.updatedAt)],
    ]),
    linkRow("tabs", "Volume", tabs),
    h("section.panel", { key: tab }, panel(volume)),
  ];
}

export function volumeView(id, tab = "") {
  if (!TABS.has(tab)) return null;
  const load = (signal) => orMissing(get(path`/volumes/${id}`, {}, signal));
  const volume = watch(`volume ${id}`, load, VOLUME_INTERVAL);
  const content = h(
    "div.page.reading",
    { key: id },
    loaded(volume, "the volume", (found) => (found ? volumePage(found, tab) : NOT_FOUND)),
  );
  return { title: `Volume ${oneLine(volume.value?.name ?? id)}`, content };
}
