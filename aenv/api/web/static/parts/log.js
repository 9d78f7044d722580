// Lines of a log, each with its time.

import { h } from "../core/dom.js";
import { clock } from "../core/format.js";
import { clip, plainOutput } from "../core/text.js";

const MAX_LINE_LENGTH = 4000;

/** An entry's `number`, if it has one, keeps its element when earlier ones are dropped. */
export const logLines = (entries, props = {}) =>
  h(
    "div.log",
    props,
    entries.map(({ number, timestamp, level, message }) =>
      h(
        "div.line",
        { key: number, class: level },
        h("time", clock(timestamp)),
        h("code", plainOutput(clip(message, MAX_LINE_LENGTH))),
      ),
    ),
  );
