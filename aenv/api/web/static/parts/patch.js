// One file's patch, with line numbers.

import { h } from "../core/dom.js";
import { memoized, watch } from "../core/live.js";
import { clip } from "../core/text.js";
import { getText, path } from "../data/api.js";
import { loaded, notice } from "./controls.js";

const MAX_PATCH_LENGTH = 1_000_000;
const MAX_LINES = 2000;
const MAX_LINE_LENGTH = 2000;
const HUNK = /^@@ -(\d+)(?:,\d+)? \+(\d+)/;

/** Leaves out git's headers, since the list of changes says the same. */
function parse(patch) {
  const lines = [];
  let numbers = null;
  for (const text of patch.split("\n")) {
    const hunk = HUNK.exec(text);
    if (hunk) {
      numbers = { before: Number(hunk[1]), after: Number(hunk[2]) };
      lines.push({ kind: "hunk", text });
    } else if (text.startsWith("diff --git ")) numbers = null;
    else if (text === "GIT binary patch") lines.push({ kind: "hunk", text: "Binary content" });
    else if (numbers && text) {
      const kind = { "+": "added", "-": "deleted", " ": "same" }[text[0]];
      const before = (kind === "same" || kind === "deleted") && numbers.before++;
      const after = (kind === "same" || kind === "added") && numbers.after++;
      lines.push({ kind: kind ?? "hunk", before, after, text });
    }
  }
  return lines;
}

const lineView = ({ kind, before, after, text }) =>
  h(
    "div.line",
    { class: kind },
    h("span.number", before),
    h("span.number", after),
    h("code", clip(text, MAX_LINE_LENGTH)),
  );

function patchView({ text, isCut }) {
  const lines = parse(text);
  const isPartial =
    isCut || lines.length > MAX_LINES || lines.some((line) => line.text.length > MAX_LINE_LENGTH);
  return [
    lines.length
      ? h("div.patch", lines.slice(0, MAX_LINES).map(lineView))
      : h("p.patch-note", "The patch has no lines for this file."),
    isPartial && notice("warn", "This is only a part. ", h("code", "aenv diff"), " gives it all."),
  ];
}

/** `version` tells apart the lists of changes that the file was opened from. */
export function filePatch(id, file, since, version) {
  const key = `patch ${JSON.stringify([id, file, since, version])}`;
  // From `/`, a file inside `.git` would be left out.
  const root = file.slice(0, file.lastIndexOf("/")) || "/";
  const query = { format: "patch", root, path: file, since };
  const load = (signal) => getText(path`/sandboxes/${id}/diff`, query, MAX_PATCH_LENGTH, signal);
  return loaded(watch(key, load), "the patch", (patch) =>
    memoized(key, [patch], () => patchView(patch)),
  );
}
