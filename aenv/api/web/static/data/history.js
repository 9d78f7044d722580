// Follows a sandbox's history. A poll asks only for what may have changed.

import { watch } from "../core/live.js";
import { get, path } from "./api.js";
import { pollInterval } from "./sandboxes.js";

const isSame = (a, b) => a?.index === b.index && a.time === b.time && a.type === b.type;

async function readHistory(id, signal, last) {
  const target = path`/sandboxes/${id}/history`;
  const entries = last?.entries ?? [];
  const firstRunning = entries.findIndex((entry) => entry.outcome === "running");
  const from = firstRunning < 0 ? entries.length - 1 : firstRunning;
  if (from > 0) {
    // A rollback reuses indexes. So read one known entry again, and see that it is still there.
    const reply = await get(target, { after: entries[from - 1].index }, signal);
    if (isSame(reply.entries[0], entries[from]) && reply.dropped === last.dropped) {
      return { ...reply, entries: [...entries.slice(0, from), ...reply.entries] };
    }
  }
  return get(target, {}, signal);
}

export const watchHistory = (sandbox) =>
  watch(
    `history ${sandbox.id} ${sandbox.state === "ended"}`,
    (signal, last) => readHistory(sandbox.id, signal, last),
    sandbox.state === "ended" ? 0 : pollInterval(sandbox),
  );

/** How many entries two histories begin with in common. */
export function sharedLength(a, b) {
  const differs = (entry, index) =>
    !isSame(b[index], entry) || b[index].sandboxID !== entry.sandboxID;
  const length = a.findIndex(differs);
  return length < 0 ? a.length : length;
}
