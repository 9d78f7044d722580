// The team's sandboxes, as far as this tab knows them. The newest are read often, and longer parts
// of the list less often, so that watching costs a node about the same at any size.

import { redraw, watch } from "../core/live.js";
import { get, getPage, orMissing, path } from "./api.js";

export const MAX_SANDBOXES = 20_000;

const POLL_INTERVAL = 2000;
const PAUSED_POLL_INTERVAL = 10_000;
const NEWEST = 100;
const RECENT = 1000;
const PAGE_SIZE = 500;
const REREAD_AFTER_EACH = 15; // Milliseconds for each sandbox that is read.

const known = new Map();
let reads = 0;
let listed = null;

/** An array that stays the same object until a sandbox changes. */
export const allSandboxes = () => (listed ??= [...known.values()]);

export const findSandbox = (id) => known.get(id);

export function forgetSandboxes() {
  known.clear();
  listed = null;
}

function store(reply, read) {
  const sandbox = {
    id: reply.sandboxID,
    state: reply.state,
    template: reply.alias ?? reply.templateID,
    parent: reply.parentSandboxID,
    node: reply.nodeID,
    cpus: reply.cpuCount,
    memoryMB: reply.memoryMB,
    mounts: reply.volumeMounts,
    startedAt: Date.parse(reply.startedAt),
    endAt: Date.parse(reply.endAt),
    endReason: reply.endReason,
    endDetail: reply.endDetail,
  };
  const signature = JSON.stringify([sandbox, reply.metadata]);
  const old = known.get(sandbox.id);
  if (old?.read > read) return; // A later request has answered first.
  if (old?.signature === signature) old.read = read;
  else {
    // A map, since a label may be called `__proto__` or `constructor`.
    const labels = new Map(Object.entries(reply.metadata));
    known.set(sandbox.id, { ...sandbox, labels, signature, read });
    listed = null;
  }
}

/** Applies what an action has done, which the next read of an old sandbox may be slow to show. */
export function noteChange(id, changes) {
  if (!known.has(id)) return;
  known.set(id, { ...known.get(id), ...changes, signature: "", read: ++reads });
  listed = null;
}

function dropMissing(labels, read, startedAfter) {
  for (const sandbox of known.values()) {
    const isCovered = sandbox.read < read && sandbox.startedAt > startedAfter;
    if (isCovered && labels.every(([key, value]) => sandbox.labels.get(key) === value)) {
      known.delete(sandbox.id);
      listed = null;
    }
  }
}

// As in the SDKs, the pairs are escaped twice inside the query.
const escapeTwice = (text) => encodeURIComponent(encodeURIComponent(text.toWellFormed()));
const metadataFilter = (labels) => labels.map((pair) => pair.map(escapeTwice).join("=")).join("&");

/** Reads at least `least` sandboxes, and then on until a page ends with one that is known. */
async function readList(labels, least, signal) {
  const read = ++reads;
  const query = { state: "running,paused,ended", metadata: metadataFilter(labels), limit: NEWEST };
  const unreachable = new Set();
  let [total, oldest, goesOn] = [0, null, true];
  while (goesOn) {
    const page = await getPage("/v2/sandboxes", query, signal);
    signal.throwIfAborted();
    oldest = page.items.at(-1);
    const isKnown =
      oldest && known.get(oldest.sandboxID)?.startedAt === Date.parse(oldest.startedAt);
    for (const item of page.items) store(item, read);
    for (const node of page.unreachable) unreachable.add(node);
    total += page.items.length;
    Object.assign(query, { nextToken: page.nextToken, limit: PAGE_SIZE });
    goesOn = page.nextToken && total < MAX_SANDBOXES && (total < least || !isKnown);
    redraw();
  }
  const reachedEnd = !query.nextToken;
  const isCut = !reachedEnd && total >= MAX_SANDBOXES;
  if (!unreachable.size) {
    dropMissing(labels, read, reachedEnd || isCut ? -Infinity : Date.parse(oldest.startedAt));
  }
  return { total, isCut, isWhole: reachedEnd || isCut, unreachable: [...unreachable] };
}

/**
 * Keeps up to date the sandboxes that have all of `labels`, which are pairs. The value says how the
 * last whole read went.
 */
export function watchSandboxes(labels = []) {
  async function load(signal, last) {
    const isDue = (readAt, size) => Date.now() > readAt + size * REREAD_AFTER_EACH;
    let least = NEWEST;
    if (!last || isDue(last.wholeAt, last.total)) least = MAX_SANDBOXES;
    else if (isDue(last.recentAt, RECENT)) least = RECENT;
    const result = await readList(labels, least, signal);
    const recentAt = result.isWhole || least > NEWEST ? Date.now() : last.recentAt;
    if (result.isWhole) return { ...result, recentAt, wholeAt: Date.now() };
    return { ...last, recentAt, unreachable: result.unreachable };
  }
  return watch(`sandboxes ${metadataFilter(labels)}`, load, POLL_INTERVAL);
}

/** How a sandbox that is no longer listed ended. Its history outlasts its place in the list. */
async function readEnd(id, signal) {
  const history = await orMissing(get(path`/sandboxes/${id}/history`, { limit: 1 }, signal));
  const last = history?.entries.at(-1);
  const end = last?.event === "ended" && { endAt: Date.parse(last.time), endDetail: last.detail };
  return history && { id, state: "ended", endReason: last?.endReason, labels: new Map(), ...end };
}

/** Keeps one sandbox up to date. Its `sandbox` is missing if it is unknown, or not loaded yet. */
export function watchSandbox(id) {
  async function load(signal, last) {
    if (last?.state === "ended") return last;
    const read = ++reads;
    const reply = await orMissing(get(path`/sandboxes/${id}`, {}, signal));
    if (!reply) return readEnd(id, signal);
    store(reply, read);
    return known.get(id);
  }
  const found = known.get(id);
  const resource = watch(`sandbox ${id}`, load, pollInterval(found));
  // The list may be slower to show an end, but only it has the labels of an ended sandbox.
  const isEndNew = resource.value?.state === "ended" && found && found.state !== "ended";
  const sandbox = isEndNew ? { ...found, ...resource.value, labels: found.labels } : found;
  return { resource, sandbox: sandbox ?? resource.value };
}

/** How often to ask about one sandbox. */
export const pollInterval = (sandbox) =>
  !sandbox || sandbox.state === "running" ? POLL_INTERVAL : PAUSED_POLL_INTERVAL;
