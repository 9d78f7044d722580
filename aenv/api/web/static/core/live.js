// Draws the page, and keeps up to date the data that it shows. A view asks for its data on every
// draw; what no view has asked for is no longer loaded. A hidden tab loads nothing.

import { render } from "./dom.js";

// After a load, wait this many times as long as it took, so that a busy node is asked less.
const PAUSE_FACTOR = 10;
const MAX_PAUSE = 15_000;
const MAX_UNUSED = 100;

const resources = new Map();
const states = new Map();
let used = new Set();
let draw = null;
let isScheduled = false;

class Resource {
  value = undefined;
  error = null;
  isLoading = false;
  #run = null; // Aborts the load under way, or the wait for the next.
  #failures = 0;
  #isDone = false;

  start() {
    if (!this.#run && !document.hidden && !(this.#isDone && !this.every)) this.refresh();
  }

  stop() {
    this.#run?.abort();
    this.#run = null;
    this.isLoading = false;
  }

  async refresh() {
    this.stop();
    const { signal } = (this.#run = new AbortController());
    const began = performance.now();
    this.isLoading = true;
    redraw();
    try {
      const value = await this.load(signal, this.value);
      signal.throwIfAborted();
      [this.value, this.error, this.#failures] = [value, null, 0];
    } catch (error) {
      if (signal.aborted) return;
      this.error = error;
      this.#failures += 1;
    }
    this.isLoading = false;
    this.#isDone = true;
    redraw();
    this.#wait(signal, performance.now() - began);
  }

  #wait(signal, took) {
    const backOff = Math.max(took * PAUSE_FACTOR, this.every * 2 ** this.#failures);
    const again = () => {
      if (signal.aborted) return;
      this.#run = null;
      this.start();
    };
    setTimeout(again, Math.max(this.every, Math.min(backOff, MAX_PAUSE)));
  }
}

/** Makes a map's key its newest, and forgets the oldest. */
function touch(map, key, create) {
  const value = map.has(key) ? map.get(key) : create();
  map.delete(key);
  map.set(key, value);
  if (map.size > MAX_UNUSED + used.size) map.delete(map.keys().next().value);
  return value;
}

/**
 * Returns `{value, error, isLoading, refresh}` for a key. `load(signal, lastValue)` runs every
 * `every` milliseconds, or only once if that is 0. An error leaves the last value in place.
 */
export function watch(key, load, every = 0) {
  const resource = touch(resources, key, () => new Resource());
  Object.assign(resource, { load, every });
  used.add(resource);
  resource.start();
  return resource;
}

/** An object for a view's own state, such as what is selected. It outlasts a visit elsewhere. */
export const remember = (key, create) => touch(states, key, create);

/** Calls `compute` again only when one of `inputs` has changed. */
export function memoized(key, inputs, compute) {
  const last = remember(`memoized ${key}`, () => ({ inputs: null }));
  if (!last.inputs?.every((input, index) => input === inputs[index])) {
    Object.assign(last, { value: compute(), inputs });
  }
  return last.value;
}

/** Loads now whatever is polled, as after an action. */
export function refreshPolled() {
  for (const resource of used) if (resource.every) resource.refresh();
}

export function forgetAll() {
  for (const resource of resources.values()) resource.stop();
  resources.clear();
  states.clear();
}

/** The error of a poll that cannot reach the node, if there is one. */
export const connectionError = () =>
  [...used].find((each) => each.every && each.error?.isTemporary)?.error;

export function redraw() {
  if (isScheduled) return;
  isScheduled = true;
  requestAnimationFrame(() => {
    isScheduled = false;
    draw();
  });
}

/** For a change that the very next key may depend on, such as a move of the focus. */
export const drawNow = () => draw();

/** Wraps a handler that changes what is shown. */
export const thenRedraw = (handler) => (event) => {
  handler(event);
  redraw();
};

export function mount(root, view) {
  draw = () => {
    const before = used;
    used = new Set();
    render(root, view());
    for (const resource of before) if (!used.has(resource)) resource.stop();
  };
  document.addEventListener("visibilitychange", redraw);
  addEventListener("resize", redraw);
  redraw();
}
