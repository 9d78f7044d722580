// The small parts that every view is made of.

import { h } from "../core/dom.js";
import { dateAndTime, relative } from "../core/format.js";
import { oneLine } from "../core/text.js";
import { icon } from "./icons.js";

export const button = (label, onclick, { icon: name, ...props } = {}) =>
  h("button.button", { type: "button", onclick, ...props }, name && icon(name), label);

export const iconButton = (name, label, onclick, props = {}) =>
  h(
    "button.icon-button",
    { type: "button", title: label, "aria-label": label, onclick, ...props },
    icon(name),
  );

/** `choices` are pairs of a value and its text, or groups as `{title, choices}`. */
export function select(label, value, choices, onChoose) {
  const option = (choice) =>
    Array.isArray(choice)
      ? h("option", { key: choice[0], value: choice[0] }, choice[1])
      : choice.choices.length > 0 &&
        h("optgroup", { key: choice.title, label: choice.title }, choice.choices.map(option));
  const onchange = (event) => onChoose(event.target.value);
  return h(
    "label.select",
    h("span", label),
    h("select", { value, onchange, "aria-label": label }, choices.map(option)),
    icon("chevron"),
  );
}

/** The box that the key "/" goes to. */
export const searchBox = (label, placeholder, value, onInput) =>
  h(
    "label.search",
    icon("search"),
    h("input", {
      type: "search",
      "aria-label": label,
      placeholder,
      value,
      spellcheck: "false",
      autocomplete: "off",
      oninput: (event) => onInput(event.target.value),
    }),
    h("kbd", { "aria-hidden": true }, "/"),
  );

/** A row of links of which one is current, drawn as "tabs" or "segments". */
export const linkRow = (kind, label, links) =>
  h(
    `nav.${kind}`,
    { "aria-label": label },
    links.map(({ text, href, isCurrent, count }) =>
      h(
        "a",
        { key: text, href, "aria-current": isCurrent ? "page" : null },
        text,
        count && h("span.count", count),
      ),
    ),
  );

export const badge = (text, tone = "", title = null) =>
  h("span.badge", { class: tone, title }, text);

export const status = (text, tone, title = null) =>
  h("span.status", { class: tone, title }, h("span.dot"), text);

export const meter = (share, tone = "") =>
  h(
    "span.meter",
    { class: tone, "aria-hidden": true },
    h("span", { style: { width: `${Math.min(Math.max(share || 0, 0), 1) * 100}%` } }),
  );

export const timeAgo = (time) => h("time", { title: dateAndTime(time) }, relative(time));

export const none = () => h("span.faint", "–");

export const notice = (tone, ...content) =>
  h(
    "div.notice",
    { class: tone, role: tone === "bad" ? "alert" : "status" },
    tone && icon("alert"),
    h("div", content),
  );

export const emptyState = (title, ...content) => h("div.empty", h("h2", title), content);

export const loading = () =>
  h(
    "div.skeleton",
    { role: "status", "aria-label": "Loading" },
    Array.from({ length: 6 }, () => h("span")),
  );

export const failure = (resource, title) =>
  h(
    "div.empty",
    { role: "alert" },
    h("h2", title),
    h("p", oneLine(resource.error.message, 1000)),
    button("Try again", () => resource.refresh(), { icon: "refresh" }),
  );

/** Shows a resource's value once it has one, and until then that it loads or why it failed. */
export function loaded(resource, what, show) {
  if (resource.value !== undefined) return show(resource.value);
  return resource.error ? failure(resource, `Cannot load ${what}`) : loading();
}

export const unreachableNotice = (nodes = []) =>
  nodes.length > 0 &&
  notice("warn", `No answer from node ${nodes.join(", ")}, so this list may be incomplete.`);

/** A table whose rows are `{key, cells}`. */
export const table = (label, titles, rows) =>
  h(
    "div.table-frame",
    h(
      "table",
      { "aria-label": label },
      h(
        "thead",
        h(
          "tr",
          titles.map((title) => h("th", { scope: "col" }, title)),
        ),
      ),
      h(
        "tbody",
        rows.map(({ key, cells }) =>
          h(
            "tr",
            { key },
            cells.map((x) => h("td", x)),
          ),
        ),
      ),
    ),
  );

/** Pairs of a name and a value. A pair without a value is left out. */
export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs.map(([name, value]) => value && h("div", h("dt", name), h("dd", value))),
  );

export const breadcrumb = (text, href) => h("a.breadcrumb", { href }, text, icon("chevron"));

/** Adds a value to a set, or removes it. */
export function toggle(set, value) {
  if (!set.delete(value)) set.add(value);
}
