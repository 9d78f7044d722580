// The load of each node, for the administrator.

import { h } from "../core/dom.js";
import { MIB, bytes, count, counted } from "../core/format.js";
import { watch } from "../core/live.js";
import { getPage } from "../data/api.js";
import { session } from "../data/session.js";
import { emptyState, facts, loaded, meter, status, unreachableNotice } from "../parts/controls.js";

const POLL_INTERVAL = 3000;
const HIGH_SHARE = 0.9;

const mebibytes = (value) => (value === undefined ? null : bytes(value * MIB));

function health({ drained, diskState = "ok" }) {
  if (diskState !== "ok") return status(`Disk ${diskState}`, "bad");
  return drained ? status("Drained", "paused") : status("Ready", "good");
}

/** `isLimit` is false for what may be promised many times over. */
const gauge = (title, used, total, write, isLimit = true) =>
  total !== undefined &&
  h(
    "div.gauge",
    h("span.muted", title),
    h("span", h("b", write(used)), h("span.faint", ` of ${write(total)}`)),
    meter(used / total, isLimit && used / total > HIGH_SHARE ? "warn" : ""),
  );

const nodeCard = (node) =>
  h(
    "article.card.node",
    { key: node.nodeID, "aria-label": `Node ${node.nodeID}` },
    h(
      "div.card-head",
      h("h2.id", node.nodeID),
      health(node),
      h("span.spacer"),
      h("span.muted", `aenv ${node.version} · ${node.vmm} ${node.vmmVersion}`),
    ),
    h(
      "div.gauges",
      gauge("Running sandboxes", node.sandboxCount, node.maxSandboxes, count),
      gauge("CPUs promised", node.allocatedCPU, node.cpuCount, count, false),
      gauge("Memory", node.memoryMB - node.availableMemoryMB, node.memoryMB, mebibytes),
      gauge("Disk", node.diskMB - node.freeDiskMB, node.diskMB, mebibytes),
    ),
    facts([
      ["Workers", node.workers],
      ["Asleep", node.sleepingCount?.toString()],
      ["Memory promised", mebibytes(node.allocatedMemoryMB)],
      ["Private", mebibytes(node.privateMemoryMB)],
      ["Shared", mebibytes(node.sharedMemoryMB)],
      ["Cache", bytes(node.cacheBytes)],
      ["Spare VMMs", count(node.spareVMMs)],
      ["Commits behind", count(node.commitsBehind)],
    ]),
  );

function nodeList() {
  const nodes = watch("nodes", (signal) => getPage("/nodes", {}, signal), POLL_INTERVAL);
  const running = nodes.value?.items.reduce((sum, node) => sum + node.sandboxCount, 0);
  const summary =
    nodes.value && `${counted(nodes.value.items.length, "node")}, ${count(running)} running`;
  return [
    h("header.page-head", h("h1", "Nodes"), h("span.muted", summary)),
    loaded(nodes, "the nodes", ({ items, unreachable }) => [
      unreachableNotice(unreachable),
      items.toSorted((a, b) => (a.nodeID < b.nodeID ? -1 : 1)).map(nodeCard),
    ]),
  ];
}

export function nodesView() {
  const content = session.identity.administrator
    ? nodeList()
    : emptyState("Only for the administrator", h("p", "The nodes' load needs that key."));
  return { title: "Nodes", content: h("div.page.reading", content) };
}
