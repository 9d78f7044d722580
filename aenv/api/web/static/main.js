// The console: the frame around every view, and which view an address stands for.

import { address, followLinks, segments } from "./core/address.js";
import { h } from "./core/dom.js";
import { connectionError, mount } from "./core/live.js";
import { oneLine, visible } from "./core/text.js";
import { applyTheme, switchTheme } from "./core/theme.js";
import { restoreSession, session, signOut } from "./data/session.js";
import { badge, emptyState, iconButton, linkRow, notice } from "./parts/controls.js";
import { logo } from "./parts/icons.js";
import { overlays } from "./parts/overlays.js";
import { listenForShortcuts, showShortcuts } from "./parts/shortcuts.js";
import { buildView } from "./views/build.js";
import { compareView } from "./views/compare.js";
import { nodesView } from "./views/nodes.js";
import { runsView } from "./views/runs.js";
import { sandboxView } from "./views/sandbox.js";
import { signInView } from "./views/sign-in.js";
import { templateView, templatesView } from "./views/templates.js";
import { volumeView, volumesView } from "./views/volumes.js";

const NOT_FOUND = {
  title: "No such page",
  content: h(
    "div.page",
    emptyState("No such page", h("a.button", { href: address([]) }, "See all runs")),
  ),
};

function viewAt([section, first, second, third]) {
  switch (section) {
    case undefined:
    case "tree":
      return runsView(section === "tree");
    case "sandboxes":
      return first && sandboxView(first, second);
    case "compare":
      return compareView(first, second, third);
    case "templates":
      if (second === "builds" && third) return buildView(first, third);
      return first ? templateView(first) : templatesView();
    case "volumes":
      return first ? volumeView(first, second) : volumesView();
    case "nodes":
      return nodesView();
  }
}

function topBar(section) {
  const { team, administrator, readOnly } = session.identity;
  const link = (text, ...parts) => ({
    text,
    href: address(parts),
    isCurrent: parts[0] === section,
  });
  const sections = [
    { ...link("Runs"), isCurrent: !["templates", "volumes", "nodes"].includes(section) },
    link("Templates", "templates"),
    link("Volumes", "volumes"),
    ...(administrator ? [link("Nodes", "nodes")] : []),
  ];
  return h(
    "header.top-bar",
    h("a.brand", { href: address([]), "aria-label": "aenv" }, logo(), h("span.optional", "aenv")),
    linkRow("sections", "Sections", sections),
    h("span.spacer"),
    h("span.text.optional", h("span.muted", "Team "), oneLine(team)),
    administrator && badge("administrator", "optional"),
    readOnly && badge("read-only"),
    h(
      "span.tools",
      iconButton("keyboard", "Keyboard shortcuts", showShortcuts, { class: "optional" }),
      iconButton("theme", "Switch between light and dark", switchTheme),
      iconButton("signOut", "Sign out", signOut),
    ),
  );
}

let lastTitle = null;
let hasAskedForKey = false;

/** After a move to another view, the keyboard goes on from its start. */
function focusIfNew(main, title) {
  if (title !== lastTitle && document.activeElement === document.body) main.focus();
  lastTitle = title;
}

function app() {
  if (!session.identity) {
    document.title = "aenv";
    hasAskedForKey ||= !session.isChecking;
    return hasAskedForKey && signInView();
  }
  const { title, content } = viewAt(segments()) || NOT_FOUND;
  document.title = `${visible(title)} · aenv`;
  const error = connectionError();
  return [
    topBar(segments()[0]),
    error && notice("bad", `${oneLine(error.message)} What you see may be out of date. Retrying…`),
    h("main", { tabindex: -1, after: (main) => focusIfNew(main, title) }, content),
    overlays(),
  ];
}

applyTheme();
followLinks();
listenForShortcuts();
restoreSession();
mount(document.getElementById("app"), app);
