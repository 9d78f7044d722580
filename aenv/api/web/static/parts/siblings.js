// The rail beside a sandbox: the other forks of its parent, best score first.

import { h } from "../core/dom.js";
import { count, shortId } from "../core/format.js";
import { memoized } from "../core/live.js";
import { oneLine } from "../core/text.js";
import { newestFirst, sortedBy, surveyLabels, toNumber, usualScore } from "../data/fields.js";
import { allSandboxes } from "../data/sandboxes.js";
import { icon } from "./icons.js";
import { compareAddress, sandboxAddress, score, stateOf } from "./sandbox-parts.js";

const MAX_SHOWN = 128;
const MAX_TELLING_LABELS = 2;

/** The forks of a sandbox's parent, with their score and the labels that tell them apart. */
export function siblingsOf({ parent }) {
  const all = allSandboxes();
  return memoized(`siblings ${parent}`, [all], () => {
    // The client's judges start from the same snapshot, and are no rollouts.
    const isSibling = (each) => each.parent === parent && !each.labels.has("aenv.judge");
    const members = parent ? newestFirst(all.filter(isSibling)) : [];
    const survey = surveyLabels(members);
    const scoreLabel = usualScore(survey);
    const telling = survey.filter((label) => label.varies && label !== scoreLabel);
    return {
      members: sortedBy(members, (each) => each.labels.get(scoreLabel?.key), true),
      scoreLabel,
      telling: telling.slice(0, MAX_TELLING_LABELS).map((label) => label.key),
    };
  });
}

/** Words speak for themselves, but a number needs its key. */
export const describeByLabels = ({ labels }, keys) =>
  keys
    .filter((key) => labels.has(key))
    .map((key) => {
      const value = oneLine(labels.get(key), 40);
      return Number.isNaN(toNumber(value)) ? value : `${oneLine(key, 20)} ${value}`;
    })
    .join(" · ");

let revealed = null;

/** Scrolls to the current sibling once, and then leaves the rail to the user. */
function reveal(item) {
  if (item !== revealed) item.scrollIntoView({ block: "nearest", inline: "nearest" });
  revealed = item;
}

/** Links to a comparison with the best of the others. */
export function compareButton(sandbox, tab) {
  const other = siblingsOf(sandbox).members.find(({ id }) => id !== sandbox.id);
  const href = other && compareAddress(sandbox.id, other.id, tab === "changes" && tab);
  return other && h("a.button", { href }, icon("compare"), "Compare");
}

export function siblingsRail(sandbox, tab) {
  const { members, scoreLabel, telling } = siblingsOf(sandbox);
  if (members.length < 2) return null;
  const position = members.findIndex(({ id }) => id === sandbox.id);
  const first = Math.max(Math.min(position - MAX_SHOWN / 2, members.length - MAX_SHOWN), 0);

  function item(sibling) {
    const isCurrent = sibling.id === sandbox.id;
    const comparison = `Compare with ${shortId(sibling.id)}`;
    const href = compareAddress(sandbox.id, sibling.id, tab === "changes" && tab);
    return h(
      "li",
      { key: sibling.id, after: isCurrent ? reveal : null },
      h(
        "a.sibling",
        { href: sandboxAddress(sibling.id, tab), "aria-current": isCurrent ? "page" : null },
        h("span.line", stateOf(sibling), h("span.id", shortId(sibling.id))),
        scoreLabel && score(sibling.labels.get(scoreLabel.key), scoreLabel),
        h("span.text.muted", describeByLabels(sibling, telling)),
      ),
      !isCurrent &&
        h("a.icon-button", { href, title: comparison, "aria-label": comparison }, icon("compare")),
    );
  }

  return h(
    "nav.rail",
    { "aria-label": "Siblings" },
    h(
      "h2",
      "Siblings",
      h("span.count", count(members.length)),
      h("span.spacer"),
      scoreLabel && h("span.text", scoreLabel.key),
    ),
    h("ul", members.slice(first, first + MAX_SHOWN).map(item)),
  );
}
