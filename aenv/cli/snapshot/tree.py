"""`aenv tree`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from aenv.cli import options, output
from aenv.cli.lookup import expand_prefix
from aenv.cli.options import omit_none
from aenv.cli.output import MAX_CELL, STATE_STYLES, plural, printable, short_name, size
from aenv.cli.sandbox.listing import metadata_of
from aenv.client.api import Json, connect

if TYPE_CHECKING:
    from rich.text import Text

MAX_INDENT = 12


def tree(
    focus: Annotated[
        str | None,
        options.sandbox_argument(
            help="Only this sandbox or snapshot, its ancestors and its descendants."
        ),
    ] = None,
    metadata: options.FilterOption = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Of sandboxes, and of snapshots.")
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Show what was forked from what, and what each snapshot stores."""
    query = omit_none(metadata=options.metadata_filter(metadata), limit=limit)
    with connect() as client, output.spinner("Reading the snapshots"):
        lineage = client.call("GET", "/lineage", params=query)
    is_complete = not (metadata or lineage["truncated"] or client.unreachable_nodes)
    graph = LineageTree(lineage, is_complete=is_complete)
    if focus is not None:
        graph.narrow_to(graph.find(focus))
    snapshots = [each for each in lineage["snapshots"] if each["immutableID"] in graph.parents]
    sandboxes = [each for each in lineage["sandboxes"] if each["sandboxID"] in graph.parents]
    if output.wants_json(as_json):
        output.print_json({**lineage, "sandboxes": sandboxes, "snapshots": snapshots})
    else:
        screen = output.console()
        for line in graph.lines():
            screen.print(line, no_wrap=True, overflow="ellipsis")
        stored = size(sum(each["addedBytes"] or 0 for each in snapshots))
        alive = plural(len(sandboxes), "sandbox", "sandboxes")
        screen.print(f"{alive}, and {stored} in {plural(len(snapshots), 'snapshot')}", style="dim")
    if lineage["truncated"]:
        output.warn("there is more. Narrow it with --metadata, or raise --limit.")
    output.warn_if_incomplete(client)


class LineageTree:
    """The tree to draw. A sandbox's parent is its snapshot of origin; a snapshot's, its sandbox."""

    def __init__(self, lineage: Json, *, is_complete: bool = True) -> None:
        self._missing_state = "ended" if is_complete else "not listed"
        self._snapshots = {each["immutableID"]: each for each in lineage["snapshots"]}
        self._sandboxes = {each["sandboxID"]: each for each in lineage["sandboxes"]}
        self.parents: dict[str, str | None] = {}  # Siblings are in order of age.
        for snapshot in sorted(lineage["snapshots"], key=lambda each: each["createdAt"]):
            source, before = snapshot["sandboxID"], self._known(snapshot["parentSnapshotID"])
            if source:  # A sandbox that has ended is known only from its snapshots.
                self.parents.setdefault(source, before)
            self.parents[snapshot["immutableID"]] = source or before
        for sandbox in sorted(lineage["sandboxes"], key=lambda each: each["startedAt"]):
            # The snapshot of a fork is unknown to the store until its commit is done.
            parent = self._known(sandbox["parentSnapshotID"]) or sandbox["parentSandboxID"]
            is_shown = parent in self.parents or parent in self._sandboxes
            self.parents.pop(sandbox["sandboxID"], None)
            self.parents[sandbox["sandboxID"]] = parent if is_shown else None

    def find(self, text: str) -> str:
        for snapshot_id, snapshot in self._snapshots.items():
            if {text, f"{text}:default"}.intersection(snapshot["names"]):
                return str(snapshot_id)
        return expand_prefix(text, self.parents, "sandbox or snapshot", "aenv tree")

    def narrow_to(self, focus: str) -> None:
        kept = {focus, *(member for member, _ in self._walk(focus))}
        ancestor = self.parents[focus]
        while ancestor is not None and ancestor not in kept:
            kept.add(ancestor)
            ancestor = self.parents[ancestor]
        self.parents = {member: parent for member, parent in self.parents.items() if member in kept}

    def lines(self) -> Iterator["Text"]:
        from rich.text import Text

        for member, has_next in self._walk(None):
            guides = ["│  " if more else "   " for more in has_next[1:-1]]
            if len(guides) > MAX_INDENT:
                guides = [f"{len(has_next) - 1:<5} ", *guides[2 - MAX_INDENT :]]
            guides += ["├─ " if has_next[-1] else "└─ "] if len(has_next) > 1 else []
            yield Text.assemble(("".join(guides), "dim"), *self._describe(member))

    def _known(self, snapshot_id: str | None) -> str | None:
        return snapshot_id if snapshot_id in self._snapshots else None

    def _walk(self, root: str | None) -> Iterator[tuple[str, tuple[bool, ...]]]:
        """Yield each descendant, and for each level down to it whether a sibling follows."""
        children = defaultdict(list)
        for member, parent in self.parents.items():
            children[parent].append(member)
        # No recursion, since a chain of forks may be thousands deep.
        pending: list[tuple[str | None, tuple[bool, ...]]] = [(root, ())]
        while pending:
            current, has_next = pending.pop()
            if current is not None and has_next:
                yield current, has_next
            below = enumerate(reversed(children.pop(current, [])))
            pending += [(child, (*has_next, position > 0)) for position, child in below]

    def _describe(self, member: str) -> list[tuple[str, str]]:
        if snapshot := self._snapshots.get(member):
            names = " ".join(map(short_name, snapshot["names"]))[:MAX_CELL]
            added = "" if snapshot["addedBytes"] is None else f" +{size(snapshot['addedBytes'])}"
            kind = "snapshot" if snapshot["sandboxID"] else "template"
            suffix = "" if snapshot["hasMemory"] else " disk only"
            return [
                (f"{kind} ", "cyan"),
                (printable(names or member), "bold" if names else ""),
                (added, "magenta"),
                (suffix, "dim"),
            ]
        sandbox = self._sandboxes.get(member)
        state = sandbox["state"] if sandbox else self._missing_state
        labels = printable(output.cut(metadata_of(sandbox))) if sandbox else ""
        return [
            (f"{member} ", ""),
            (state, STATE_STYLES.get(state, "dim")),
            (f" {labels}".rstrip(), "dim"),
        ]
