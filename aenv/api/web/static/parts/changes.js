// What a sandbox changed on its disk. A diff freezes a running guest for a moment, so it is taken
// only on request.

import { option, setOptions } from "../core/address.js";
import { h } from "../core/dom.js";
import { bytes, count, counted, shortId } from "../core/format.js";
import { memoized, remember, thenRedraw, watch } from "../core/live.js";
import { oneLine } from "../core/text.js";
import { path, request } from "../data/api.js";
import { mayWrite } from "../data/session.js";
import {
  badge,
  button,
  emptyState,
  failure,
  loading,
  notice,
  searchBox,
  timeAgo,
  toggle,
} from "./controls.js";
import { icon } from "./icons.js";
import { filePatch } from "./patch.js";

const CHANGES_AT_ONCE = 200;
const KINDS = { added: "A", modified: "M", deleted: "D" };
const TEST_PATHS = [
  /\/(tests?|testing|specs?|__tests__)\//,
  /\/(test_[^/]*|conftest\.py|pytest\.ini)$/,
  /[._](test|spec)\.\w+$/,
];
const CACHE_PATH = /\/(__pycache__|\.pytest_cache)\//;

const isTest = ({ path, type }) =>
  type !== "directory" && TEST_PATHS.some((each) => each.test(path)) && !CACHE_PATH.test(path);

const scope = () => ({ since: option("since") ?? "", path: option("path") ?? "" });

function stateOf(sandbox) {
  const key = `diff ${JSON.stringify([sandbox.id, scope()])}`;
  const create = () => ({ key, version: 0, opened: new Set(), filter: "", most: CHANGES_AT_ONCE });
  return remember(key, create);
}

/** Asks for a new diff. Open patches are closed, since each would take a diff of its own. */
export function requestDiff(sandbox) {
  const state = stateOf(sandbox);
  state.version += 1;
  state.opened.clear();
}

/** The resource of a sandbox's diff, if one was asked for. A paused one has no guest to disturb. */
export function diffOf(sandbox) {
  const state = stateOf(sandbox);
  if (sandbox.state === "paused") state.version ||= 1;
  const query = scope();
  async function load(signal) {
    const reply = await request("GET", path`/sandboxes/${sandbox.id}/diff`, { query, signal });
    return { ...(await reply.json()), takenAt: Date.now() };
  }
  return state.version ? watch(`${state.key} ${state.version}`, load) : null;
}

function attributes({ type, kind, fields = [], target, size, mode, uid, gid }) {
  const notes = [
    target !== undefined && target !== null && `→ ${oneLine(target, 80)}`,
    fields.includes("type") && `now a ${type}`,
    fields.includes("mode") && `mode ${mode.toString(8).padStart(4, "0")}`,
    fields.includes("owner") && `owner ${uid}:${gid}`,
    fields.includes("xattrs") && "xattrs",
    type === "file" ? kind !== "deleted" && bytes(size) : type,
  ];
  return notes.filter(Boolean).join(" · ");
}

function changeItem(change, sandbox, state, { since }, otherPaths) {
  const key = change.pathBase64 ?? change.path;
  // A patch is asked for by its path, which has to be text.
  const hasPatch = mayWrite() && change.type === "file" && !change.pathBase64;
  const isOpen = state.opened.has(key);
  const name = change.path.lastIndexOf("/") + 1;
  const props = { "aria-expanded": isOpen, onclick: thenRedraw(() => toggle(state.opened, key)) };
  return h(
    "li",
    { key },
    h(
      hasPatch ? "button.entry" : "div.entry",
      hasPatch ? props : {},
      hasPatch ? icon("chevron") : h("span.icon"),
      h("abbr.kind", { class: change.kind, title: change.kind }, KINDS[change.kind]),
      h(
        "code.path",
        { title: oneLine(change.path, 4096) },
        h("span.text.muted", oneLine(change.path.slice(0, name), 300)),
        h("span.text", oneLine(change.path.slice(name), 300)),
      ),
      isTest(change) && badge("test", "warn", "Its path looks like a test's."),
      otherPaths && !otherPaths.has(change.path) && badge("only here"),
      h("span.text.faint.optional", attributes(change)),
    ),
    isOpen && filePatch(sandbox.id, change.path, since, state.version),
  );
}

/** Puts tests first, so that no number of other changes can bury them. */
function survey(changes) {
  const { true: tests = [], false: others = [] } = Object.groupBy(changes, isTest);
  return { tests, ordered: [...tests, ...others], byKind: Object.groupBy(changes, (x) => x.kind) };
}

function changeList(sandbox, diff, otherPaths) {
  const state = stateOf(sandbox);
  const { tests, ordered, byKind } = memoized(state.key, [diff], () => survey(diff.changes));
  const shown = ordered.filter((change) => change.path.includes(state.filter));
  const onFilter = thenRedraw((text) => (state.filter = text));
  const showMore = thenRedraw(() => (state.most += CHANGES_AT_ONCE));
  const again = thenRedraw(() => requestDiff(sandbox));
  const tallies = Object.keys(KINDS).map(
    (kind) =>
      byKind[kind] && h("span.tally", { class: kind }, `${count(byKind[kind].length)} ${kind}`),
  );
  return h(
    "div.card",
    h(
      "div.card-head",
      h("b", counted(diff.changes.length, "change")),
      tallies,
      h("span.spacer"),
      ordered.length > 20 && searchBox("Filter paths", "Filter paths", state.filter, onFilter),
      h("span.muted.optional", `since ${shortId(diff.since)}, taken `, timeAgo(diff.takenAt)),
      button("Take again", again, { icon: "refresh", class: "quiet" }),
    ),
    tests.length > 0 &&
      notice(
        "warn",
        h("b", `It changed ${counted(tests.length, "test file")}. `),
        "Check that its reward was earned.",
      ),
    diff.truncated && notice("warn", "The list is cut short. Narrow it to a folder."),
    h(
      "ul.entries",
      shown.slice(0, state.most).map((x) => changeItem(x, sandbox, state, diff, otherPaths)),
    ),
    shown.length > state.most &&
      button(`Show more (${count(shown.length - state.most)})`, showMore, {
        class: "quiet more",
      }),
  );
}

/** `otherPaths` are those that the sandbox beside it changed. */
export function changesOf(sandbox, onRequest, otherPaths) {
  if (sandbox.state === "ended") {
    return emptyState(
      "Its disk is gone",
      h("p", "Pause a rollout, and its changes stay in reach."),
    );
  }
  const diff = diffOf(sandbox);
  if (!diff) {
    return emptyState(
      "See what it changed",
      h(
        "p",
        "The node reads the disk from outside the guest, and freezes it for a moment to do so.",
      ),
      button("Take a diff", thenRedraw(onRequest), { class: "primary" }),
    );
  }
  if (diff.value) return changeList(sandbox, diff.value, otherPaths);
  return diff.error && !diff.isLoading ? failure(diff, "Cannot take the diff") : loading();
}

/** Narrows the diff to a folder, or takes it since another snapshot. */
export function scopeForm(onRequest) {
  const onsubmit = (event) => {
    event.preventDefault();
    setOptions(Object.fromEntries(new FormData(event.target)));
    onRequest();
  };
  const field = (label, name, placeholder) =>
    h(
      "label.select",
      h("span", label),
      h("input", { name, placeholder, defaultValue: scope()[name] }),
    );
  return h(
    "form.toolbar",
    { onsubmit },
    field("Under", "path", "/"),
    field("Since", "since", "its start"),
    h("button.button", "Apply"),
  );
}

export function changesPanel(sandbox) {
  const onRequest = () => requestDiff(sandbox);
  return [sandbox.state !== "ended" && scopeForm(onRequest), changesOf(sandbox, onRequest)];
}
