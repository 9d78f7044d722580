// The one modal dialog, and the messages that say how an action went.

import { h } from "../core/dom.js";
import { redraw } from "../core/live.js";
import { oneLine } from "../core/text.js";
import { button, iconButton } from "./controls.js";
import { icon } from "./icons.js";

const MESSAGE_TIME = 5000;
const MAX_MESSAGES = 3;

let open = null;
let messages = [];
let serial = 0;

/** Shows a dialog. With `confirm` it is a form, and `onConfirm` gets its `FormData`. */
export function showDialog(dialog) {
  open = { ...dialog, key: ++serial };
  redraw();
}

/** An error stays until it is dismissed. */
export function showMessage(text, { isError = false } = {}) {
  const message = { text, isError, key: ++serial };
  messages = [...messages, message].slice(-MAX_MESSAGES);
  if (!isError) setTimeout(() => dismiss(message), MESSAGE_TIME);
  redraw();
}

function dismiss(message) {
  messages = messages.filter((each) => each !== message);
  redraw();
}

function dialogView(dialog) {
  const { key, title, content, confirm, isDangerous, onConfirm } = dialog;
  const after = (element) => {
    if (!dialog.wasShown) element.showModal();
    dialog.wasShown = true;
  };
  const onclose = () => {
    if (open === dialog) open = null;
    redraw();
  };
  const close = (event) => event.target.closest("dialog").close();
  const onsubmit = (event) => {
    event.preventDefault();
    close(event);
    onConfirm(new FormData(event.target));
  };
  return h(
    "dialog",
    { key, after, onclose, "aria-labelledby": "dialog-title" },
    h(
      "form",
      { onsubmit },
      h("h2", { id: "dialog-title" }, title),
      content,
      h(
        "footer",
        button(confirm ? "Cancel" : "Close", close),
        confirm && h("button.button", { class: isDangerous ? "danger" : "primary" }, confirm),
      ),
    ),
  );
}

const messageView = (message) =>
  h(
    "div.message",
    { key: message.key, class: message.isError ? "bad" : "good" },
    icon(message.isError ? "alert" : "check"),
    h("span", oneLine(message.text, 500)),
    iconButton("close", "Dismiss", () => dismiss(message)),
  );

export const overlays = () => [
  open && dialogView(open),
  h("div.messages", { "aria-live": "polite" }, messages.map(messageView)),
];
