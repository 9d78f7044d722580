// Pausing, resuming, forking and killing: the buttons, their dialogs and the calls.

import { h } from "../core/dom.js";
import { counted, shortId } from "../core/format.js";
import { redraw, refreshPolled } from "../core/live.js";
import { path, request } from "../data/api.js";
import { exactLabels, parseTerms } from "../data/filter.js";
import { noteChange } from "../data/sandboxes.js";
import { mayWrite } from "../data/session.js";
import { button } from "./controls.js";
import { showDialog, showMessage } from "./overlays.js";

const CONCURRENT_CALLS = 4; // A browser has six connections, and the polls need some.
const MAX_FORKS = 100;
const DEFAULT_MINUTES = 30;
const MAX_MINUTES = 525_600;

const busy = new Set();

const named = (sandboxes) =>
  sandboxes.length === 1
    ? `sandbox ${shortId(sandboxes[0].id)}`
    : counted(sandboxes.length, "sandbox", "sandboxes");

/** Runs `call(id)` for each sandbox, and returns the errors. */
async function callEach(sandboxes, call) {
  const waiting = sandboxes.map(({ id }) => id);
  const errors = [];
  for (const id of waiting) busy.add(id);
  redraw();
  async function work() {
    for (let id; (id = waiting.pop());) {
      await call(id).catch((error) => errors.push(error));
      busy.delete(id);
      redraw();
    }
  }
  await Promise.all(Array.from({ length: CONCURRENT_CALLS }, work));
  refreshPolled();
  return errors;
}

function report(errors, total, verb, success) {
  if (!errors.length) return showMessage(success);
  const share = total > 1 ? ` ${errors.length} of ${total}` : "";
  showMessage(`Could not ${verb}${share}: ${errors[0].message}`, { isError: true });
}

async function pause(sandboxes) {
  const errors = await callEach(sandboxes, async (id) => {
    await request("POST", path`/sandboxes/${id}/pause`);
    noteChange(id, { state: "paused" });
  });
  report(errors, sandboxes.length, "pause", `Paused ${named(sandboxes)}.`);
}

async function resume(sandboxes, timeout) {
  const errors = await callEach(sandboxes, async (id) => {
    await request("POST", path`/sandboxes/${id}/resume`, { body: { timeout } });
    noteChange(id, { state: "running", endAt: Date.now() + timeout * 1000 });
  });
  report(errors, sandboxes.length, "resume", `Resumed ${named(sandboxes)}.`);
}

async function kill(sandboxes) {
  const errors = await callEach(sandboxes, async (id) => {
    await request("DELETE", path`/sandboxes/${id}`);
    noteChange(id, { state: "ended", endReason: "killed", endAt: Date.now() });
  });
  report(errors, sandboxes.length, "kill", `Killed ${named(sandboxes)}.`);
}

async function fork(sandbox, body) {
  let children = [];
  const refused = await callEach([sandbox], async (id) => {
    children = await (await request("POST", path`/sandboxes/${id}/fork`, { body })).json();
  });
  const errors = [...refused, ...children.flatMap((child) => child.error ?? [])];
  const success = `Forked ${counted(body.count, "child", "children")}.`;
  report(errors, children.length, "fork", success);
}

const field = (label, props, hint) =>
  h("label.field", h("span", label), h("input", props), hint && h("small", hint));

const numberField = (label, name, initial, max, hint) =>
  field(
    label,
    { type: "number", name, defaultValue: `${initial}`, min: 1, max, required: true },
    hint,
  );

const lifetimeField = (hint) =>
  numberField("Minutes to run", "minutes", DEFAULT_MINUTES, MAX_MINUTES, hint);

const askToResume = (sandboxes) =>
  showDialog({
    title: `Resume ${named(sandboxes)}`,
    content: lifetimeField("It is then killed or paused, as was chosen when it was created."),
    confirm: "Resume",
    onConfirm: (form) => resume(sandboxes, form.get("minutes") * 60),
  });

const askToKill = (sandboxes) =>
  showDialog({
    title: `Kill ${named(sandboxes)}?`,
    content: h("p", "Memory and files are lost, and no diff can be taken. This cannot be undone."),
    confirm: "Kill",
    isDangerous: true,
    onConfirm: () => kill(sandboxes),
  });

function checkLabels({ target }) {
  const isValid = parseTerms(target.value).every((term) => term.operator === "=");
  target.setCustomValidity(isValid ? "" : "Write each label as key=value.");
}

function forkRequest(form) {
  const labels = exactLabels(parseTerms(form.get("labels")));
  return {
    count: Number(form.get("count")),
    timeout: form.get("minutes") * 60,
    metadata: Object.fromEntries(labels.map(([key, value]) => [key, value || null])),
  };
}

const askToFork = ([sandbox]) =>
  showDialog({
    title: `Fork ${named([sandbox])}`,
    content: [
      numberField("Children", "count", 1, MAX_FORKS),
      lifetimeField(),
      field(
        "Labels",
        { name: "labels", placeholder: "probe=1 reward=", oninput: checkLabels },
        "They are added to the parent's. An empty value removes a label.",
      ),
    ],
    confirm: "Fork",
    onConfirm: (form) => fork(sandbox, forkRequest(form)),
  });

/** A button for each action that the key may take on some of the sandboxes. */
export function actionButtons(sandboxes) {
  if (!mayWrite()) return [];
  const { running = [], paused = [] } = Object.groupBy(sandboxes, (each) => each.state);
  function offer(label, icon, targets, act) {
    const isBusy = targets.some(({ id }) => busy.has(id));
    // Not `disabled`, which would take the focus away.
    const props = { icon, "aria-disabled": isBusy };
    return targets.length > 0 && button(label, () => isBusy || act(targets), props);
  }
  return [
    // One button for both, so that it keeps the focus when it turns into the other.
    offer("Pause", "pause", running, pause) || offer("Resume", "resume", paused, askToResume),
    running.length > 0 && offer("Resume", "resume", paused, askToResume),
    sandboxes.length === 1 && offer("Fork", "fork", running, askToFork),
    offer("Kill", "kill", [...running, ...paused], askToKill),
  ];
}
