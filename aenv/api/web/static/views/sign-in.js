// Asks for a key.

import { h } from "../core/dom.js";
import { session, signIn } from "../data/session.js";
import { notice } from "../parts/controls.js";
import { logo } from "../parts/icons.js";

const LOCAL_HOST = /^(.*\.)?localhost$|^127\.|^\[::1\]$/;

function onsubmit(event) {
  event.preventDefault();
  signIn(event.target.querySelector("input").value.trim());
}

export function signInView() {
  const isExposed = location.protocol === "http:" && !LOCAL_HOST.test(location.hostname);
  return h(
    "main.sign-in",
    h(
      "form.card",
      { onsubmit },
      logo(),
      h("h1", "Sign in to aenv"),
      h("p.muted", "The console shows your team's sandboxes, and offers what your key may do."),
      h(
        "label.field",
        h("span", "API key"),
        // A saved password would be offered on sandboxes' hosts too, which are of the same site.
        h("input", {
          type: "password",
          autocomplete: "one-time-code",
          required: true,
          autofocus: true,
        }),
      ),
      session.problem && notice("bad", session.problem),
      isExposed &&
        notice("warn", "This node has no TLS, so the key crosses the network in the clear."),
      h("button.button.primary", { "aria-disabled": session.isChecking }, "Sign in"),
      h(
        "small.muted",
        "On a node, ",
        h("code", "aenv env"),
        " prints the administrator's key. The browser keeps a key only for its open tabs.",
      ),
    ),
  );
}
