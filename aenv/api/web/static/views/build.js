// One build of a template, with its log as it is written.

import { address } from "../core/address.js";
import { h } from "../core/dom.js";
import { count, duration, shortId } from "../core/format.js";
import { memoized, remember, watch } from "../core/live.js";
import { clip, oneLine } from "../core/text.js";
import { get, orMissing, path } from "../data/api.js";
import { breadcrumb, emptyState, loaded, notice, status } from "../parts/controls.js";
import { logLines } from "../parts/log.js";

const POLL_INTERVAL = 1000;
const LINES_PER_PAGE = 100; // The node's: a reply that ends short of a page is the last for now.
const MAX_LINES = 5000;
const FOLLOW_WITHIN = 40; // Pixels from the end.
const STATUSES = {
  waiting: ["Waiting", "paused"],
  building: ["Building", "busy"],
  ready: ["Ready", "good"],
  error: ["Failed", "bad"],
};

const NO_LOG = emptyState(
  "No log",
  h("p", "Only your team's own builds have one. The node makes ", h("code", "base"), " without."),
);

const hasEnded = (build) => build?.status === "ready" || build?.status === "error";

export const buildStatus = (name) => status(...STATUSES[name]);

export const buildTime = (build) =>
  duration(
    Math.max(
      (hasEnded(build) ? new Date(build.updatedAt) : new Date()) - new Date(build.createdAt),
      0,
    ),
  );

async function readBuild(target, signal, last) {
  let { lines, total } = last ?? { lines: [], total: 0 };
  for (;;) {
    const reply = await get(target, { logsOffset: total }, signal);
    const added = reply.logEntries.map((entry, offset) => ({ ...entry, number: total + offset }));
    if (added.length) lines = [...lines, ...added].slice(-MAX_LINES);
    total += added.length;
    if (!added.length || total % LINES_PER_PAGE) return { ...reply, lines, total };
  }
}

/** Stays at the end of the log, unless the reader has scrolled away from it. */
function following(state) {
  return {
    role: "log",
    "aria-label": "Build log",
    tabindex: 0,
    onscroll: ({ target: { scrollHeight, scrollTop, clientHeight } }) => {
      state.follows = scrollHeight - scrollTop - clientHeight < FOLLOW_WITHIN;
    },
    after: (log) => {
      if (state.follows && log.scrollHeight !== state.height) log.scrollTop = log.scrollHeight;
      state.height = log.scrollHeight;
    },
  };
}

function buildLog({ lines, total, reason }, state) {
  return [
    reason &&
      notice(
        "bad",
        h("b", reason.step ? `Step ${oneLine(reason.step)} failed.` : "The build failed."),
        h("pre", clip(reason.message.split("\n")[0], 2000)), // The rest repeats the log's end.
      ),
    total > lines.length &&
      notice("", `These are the last ${count(lines.length)} of ${count(total)} lines.`),
    lines.length
      ? h(
          "div.card.filling",
          memoized("log", [lines], () => logLines(lines, following(state))),
        )
      : emptyState("No output"),
  ];
}

export function buildView(templateId, buildId) {
  const target = path`/templates/${templateId}/builds/${buildId}/status`;
  const state = remember(target, () => ({ follows: true, isDone: false }));
  const load = (signal, last) => orMissing(readBuild(target, signal, last));
  const build = watch(target, load, state.isDone ? 0 : POLL_INTERVAL);
  state.isDone = hasEnded(build.value);
  const content = h(
    "div.page.filling",
    h(
      "header.page-head",
      breadcrumb("Templates", address(["templates"])),
      h("h1.text", build.value ? `Build of ${oneLine(build.value.name)}` : "Build"),
      h("span.id.muted", shortId(buildId)),
      build.value && buildStatus(build.value.status),
    ),
    loaded(build, "the build's log", (value) => (value ? buildLog(value, state) : NO_LOG)),
  );
  return { title: `Build ${shortId(buildId)}`, content };
}
