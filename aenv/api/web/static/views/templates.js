// The team's templates, and its recent builds.

import { address, option, setOptions } from "../core/address.js";
import { h } from "../core/dom.js";
import { MIB, bytes, count, counted, shortId } from "../core/format.js";
import { remember, thenRedraw, watch } from "../core/live.js";
import { oneLine } from "../core/text.js";
import { get, getPage, path } from "../data/api.js";
import {
  badge,
  breadcrumb,
  button,
  emptyState,
  loaded,
  searchBox,
  table,
  timeAgo,
} from "../parts/controls.js";
import { buildStatus, buildTime } from "./build.js";

const TEMPLATES_INTERVAL = 15_000;
const BUILDS_INTERVAL = 3000;
const RECENT_BUILDS = 8;
const PAGE_SIZE = 100;

const nameOf = (template) => template.names[0] ?? template.templateID;

const sizeOf = ({ cpuCount, memoryMB, diskSizeMB }) =>
  cpuCount ? `${cpuCount} CPU, ${bytes(memoryMB * MIB)}, ${bytes(diskSizeMB * MIB)} disk` : "";

const buildLink = (templateId, { buildID }, text) =>
  h("a.text", { href: address(["templates", templateId, "builds", buildID]) }, text);

async function readTemplates(pages, signal) {
  const items = [];
  let nextToken;
  do {
    const page = await getPage("/v2/templates", { limit: PAGE_SIZE, nextToken }, signal);
    items.push(...page.items);
    nextToken = page.nextToken;
  } while (nextToken && items.length < pages * PAGE_SIZE);
  return { items, hasMore: Boolean(nextToken) };
}

const templateRow = (template) => ({
  key: template.templateID,
  cells: [
    h(
      "span.inline",
      h("a.text", { href: address(["templates", template.templateID]) }, oneLine(nameOf(template))),
      template.isDefault && badge("default"),
      template.public && badge("public"),
    ),
    sizeOf(template),
    count(template.buildCount),
    timeAgo(template.updatedAt),
  ],
});

function templateTable() {
  const state = remember("templates", () => ({ pages: 1 }));
  const load = (signal) => readTemplates(state.pages, signal);
  const templates = watch("templates", load, TEMPLATES_INTERVAL);
  const loadMore = thenRedraw(() => {
    state.pages += 1;
    templates.refresh();
  });
  return loaded(templates, "the templates", ({ items, hasMore }) => {
    const shown = items.filter((each) => nameOf(each).includes(option("q") ?? ""));
    return [
      shown.length
        ? table("Templates", ["Template", "Size", "Builds", "Updated"], shown.map(templateRow))
        : emptyState("No template matches"),
      hasMore && button(`Load more than these ${count(items.length)}`, loadMore),
    ];
  });
}

function recentBuilds() {
  const load = (signal) => get("/builds", { limit: RECENT_BUILDS }, signal);
  const row = (build) => ({
    key: build.buildID,
    cells: [
      buildLink(build.templateID, build, oneLine(build.name)),
      buildStatus(build.status),
      buildTime(build),
      timeAgo(build.createdAt),
    ],
  });
  return loaded(watch("builds", load, BUILDS_INTERVAL), "the builds", (builds) =>
    builds.length
      ? table("Recent builds", ["Build of", "Status", "Time", "Started"], builds.map(row))
      : h("p.muted", "None yet. ", h("code", "aenv build"), " makes a template from a Dockerfile."),
  );
}

export function templatesView() {
  const content = h(
    "div.page.reading",
    { key: "templates" },
    h("header.page-head", h("h1", "Templates")),
    h("section.panel", h("h2", "Recent builds"), recentBuilds()),
    h(
      "section.panel",
      h(
        "div.toolbar",
        h("h2", "Ready to start"),
        h("span.spacer"),
        searchBox("Filter", "Filter by name", option("q") ?? "", (q) => setOptions({ q })),
      ),
      templateTable(),
    ),
  );
  return { title: "Templates", content };
}

export function templateView(id) {
  const template = watch(`template ${id}`, (signal) => get(path`/v2/templates/${id}`, {}, signal));
  const load = (signal) => get(path`/templates/${id}/builds`, { limit: PAGE_SIZE }, signal);
  const builds = watch(`builds ${id}`, load, BUILDS_INTERVAL);
  const name = oneLine(template.value ? nameOf(template.value) : id);
  const row = (build) => ({
    key: build.buildID,
    cells: [
      buildLink(template.value?.templateID ?? id, build, h("span.id", shortId(build.buildID))),
      buildStatus(build.status),
      h(
        "span.inline",
        build.tags.map((tag) => badge(oneLine(tag, 40))),
      ),
      sizeOf(build),
      timeAgo(build.createdAt),
    ],
  });
  const content = h(
    "div.page.reading",
    { key: id },
    h(
      "header.page-head",
      breadcrumb("Templates", address(["templates"])),
      h("h1.text", name),
      builds.value && h("span.muted", counted(builds.value.length, "build")),
    ),
    loaded(builds, "the builds", (found) =>
      table("Builds", ["Build", "Status", "Tags", "Size", "Started"], found.map(row)),
    ),
  );
  return { title: name, content };
}
