// What a sandbox did: its commands with their output, its files, and the events of its life.

import { h } from "../core/dom.js";
import { bytes, clock, count, counted, dateAndTime, duration, shortId } from "../core/format.js";
import { remember, thenRedraw } from "../core/live.js";
import { clip, oneLine, plainOutput } from "../core/text.js";
import { watchHistory } from "../data/history.js";
import { badge, button, emptyState, facts, loaded, notice, toggle } from "./controls.js";
import { icon } from "./icons.js";
import { describeEnd } from "./sandbox-parts.js";

const ENTRIES_AT_ONCE = 200;
const FILE_ACTIONS = { write: "Wrote", mkdir: "Made", move: "Moved", remove: "Removed" };
const EVENTS = {
  started: "Started",
  forked: "Forked",
  captured: "Captured",
  paused: "Paused",
  suspended: "Suspended",
  resumed: "Resumed",
  rolled_back: "Rolled back",
  ended: "Ended",
};

function outcome({ outcome, exitCode }) {
  if (outcome === "exited") return badge(`exit ${exitCode}`, exitCode ? "bad" : "");
  if (outcome === "running") return badge("running", "good");
  if (outcome === "unknown") return badge("unknown", "", "Nobody followed it to its end.");
  return badge(outcome === "timeout" ? "timed out" : outcome, "warn");
}

const omitted = (size) => size > 0 && h("span.omitted", `${bytes(size)} left out`);

function output(name, { head, tail, bytes: size, omittedBytes }) {
  const text = [plainOutput(head), omitted(omittedBytes), plainOutput(tail)];
  return (
    size > 0 && h("div.output", { class: name }, h("h4", name), h("pre", { tabindex: 0 }, text))
  );
}

function commandDetails(entry) {
  const { command, stdout, stderr } = entry;
  const isLong = command.length > 60 || command.includes("\n");
  return h(
    "div.details",
    isLong &&
      h(
        "div.output",
        h("h4", "command"),
        h("pre", { tabindex: 0 }, command, omitted(entry.omittedCommandBytes)),
      ),
    stdout ? [output("stdout", stdout), output("stderr", stderr)] : null,
    facts([
      ["User", oneLine(entry.user ?? "")],
      ["Folder", oneLine(entry.cwd ?? "")],
      ["PID", entry.pid],
      ["Terminal", entry.terminal && "yes"],
      ["Output", stdout ? !stdout.bytes && !stderr.bytes && "none" : "hidden from a read-only key"],
    ]),
  );
}

const timeOf = ({ time }) => h("time", { title: dateAndTime(time) }, clock(time));

function commandEntry(entry, key, opened) {
  const isOpen = opened.has(key);
  return [
    h(
      "button.entry",
      { "aria-expanded": isOpen, onclick: thenRedraw(() => toggle(opened, key)) },
      timeOf(entry),
      icon("chevron"),
      h("code.text", oneLine(entry.command, 300)),
      entry.durationMs !== null && h("span.faint", duration(entry.durationMs)),
      outcome(entry),
    ),
    isOpen && commandDetails(entry),
  ];
}

const fileEntry = (entry) =>
  h(
    "div.entry",
    timeOf(entry),
    icon("file"),
    h(
      "span.text",
      { title: oneLine(entry.path, 4096) },
      h("span.muted", `${FILE_ACTIONS[entry.action] ?? entry.action} `),
      h("code", oneLine(entry.path, 300)),
      entry.destination && [h("span.muted", " to "), h("code", oneLine(entry.destination, 300))],
    ),
    entry.bytes >= 0 && h("span.faint", bytes(entry.bytes)),
  );

function eventEntry(entry) {
  const notes = [
    entry.endReason && describeEnd(entry.endReason)[0].toLowerCase(),
    entry.snapshotID && `snapshot ${shortId(entry.snapshotID)}`,
    entry.detail && oneLine(entry.detail),
  ];
  return h(
    "div.entry.event",
    timeOf(entry),
    h("span.mark"),
    h(
      "span.text",
      { title: clip(entry.detail ?? "", 2000) || null },
      EVENTS[entry.event] ?? entry.event,
      h(
        "span.faint",
        notes.map((note) => note && ` · ${note}`),
      ),
    ),
  );
}

const ENTRY_VIEWS = { command: commandEntry, file: fileEntry, event: eventEntry };

/** The newest entries, and a button for more. `name` tells this list's state from others'. */
export function entryList(name, entries) {
  const state = remember(`entries ${name}`, () => ({ opened: new Set(), first: null }));
  // The start stays put as entries arrive, so that none vanishes under the reader's eyes.
  const newest = Math.max(entries.length - ENTRIES_AT_ONCE, 0);
  state.first = Math.min(state.first ?? newest, newest);
  const showEarlier = thenRedraw(() => (state.first = Math.max(state.first - ENTRIES_AT_ONCE, 0)));
  return [
    state.first > 0 &&
      button(`Show earlier (${count(state.first)})`, showEarlier, { class: "quiet more" }),
    h(
      "ol.entries",
      entries.slice(state.first).map((entry) => {
        const key = `${entry.index} ${entry.time}`;
        return h("li", { key }, ENTRY_VIEWS[entry.type]?.(entry, key, state.opened));
      }),
    ),
  ];
}

/** Entries that came before the ones of interest. They are folded until asked for. */
export function foldedEntries(name, title, entries) {
  const state = remember(`folded ${name}`, () => ({ isOpen: false }));
  const onclick = thenRedraw(() => (state.isOpen = !state.isOpen));
  return (
    entries.length > 0 &&
    h(
      "div.card.inherited",
      h(
        "button.card-head",
        { "aria-expanded": state.isOpen, onclick },
        icon("chevron"),
        title,
        h("span.muted", tally(entries)),
      ),
      state.isOpen && entryList(`folded ${name}`, entries),
    )
  );
}

export function tally(entries) {
  const commands = entries.filter((entry) => entry.type === "command");
  const failed = commands.filter((each) => each.exitCode || each.outcome === "timeout").length;
  const files = entries.filter((entry) => entry.type === "file").length;
  const parts = [
    counted(commands.length, "command"),
    failed && `${count(failed)} failed`,
    files && counted(files, "file call"),
  ];
  return parts.filter(Boolean).join(" · ");
}

export function gapsNotice({ enabled, truncated, dropped }) {
  if (!enabled) return notice("", "This node records no history.");
  const lost = dropped ? `Its oldest ${counted(dropped, "entry", "entries")} were cut.` : "";
  return truncated && notice("warn", `This history is incomplete. ${lost}`);
}

export const historyPanel = (sandbox) =>
  loaded(watchHistory(sandbox), "the history", (history) => {
    const { entries } = history;
    if (!entries.length && history.enabled && !history.truncated) {
      return emptyState("No history", h("p", "Commands appear here as they start."));
    }
    const own = entries.filter((entry) => entry.sandboxID === sandbox.id);
    const inherited = entries.filter((entry) => entry.sandboxID !== sandbox.id);
    const source = inherited.length > 0 && shortId(inherited.at(-1).sandboxID);
    return [
      gapsNotice(history),
      foldedEntries(sandbox.id, h("b", "Inherited from ", h("span.id", source)), inherited),
      own.length > 0 &&
        h(
          "div.card.own",
          h("div.card-head", h("b", "This sandbox"), h("span.muted", tally(own))),
          entryList(sandbox.id, own),
        ),
    ];
  });
