"""Makes the processes of a node answer each of its peer calls as one."""

from collections import ChainMap
from collections.abc import Awaitable, Callable, Sequence
from functools import wraps
from itertools import chain
from typing import Any

import trio

from aenv.cluster.membership import Membership
from aenv.cluster.peers import Handler, Peers
from aenv.errors import AenvError
from aenv.node.workers.siblings import MAIN, Siblings
from aenv.node.workers.starter import discard, start_in_shares
from aenv.p2p.mesh import PeerAccess
from aenv.p2p.rpc import describe_error
from aenv.sandbox.labels import LabelChanges

Arguments = dict[str, Any]
Rule = Callable[[Siblings, str, Arguments], Awaitable[Any]]


class NodePeers(Peers):
    """`Peers` for any process of a node that has workers."""

    has_workers = True

    def __init__(self, members: Membership, mesh: PeerAccess | None, siblings: Siblings) -> None:
        super().__init__(members, mesh)
        self._siblings = siblings

    def provide(self, method: str, handler: Handler) -> None:
        rule = RULES[method]

        @wraps(handler)  # A call is checked against the handler's signature.
        async def dispatch(**arguments: object) -> Any:
            return await rule(self._siblings, method, arguments)

        self._siblings.handle(method, handler)
        super().provide(method, dispatch)


async def _to_main(siblings: Siblings, method: str, arguments: Arguments) -> Any:
    return await siblings.call(MAIN, method, **arguments)


async def _to_owner(siblings: Siblings, method: str, arguments: Arguments) -> Any:
    return await siblings.call(siblings.owner_of(arguments["sandbox_id"]), method, **arguments)


def _to_workers(merge: Callable[[list[Any]], Any]) -> Rule:
    async def ask(siblings: Siblings, method: str, arguments: Arguments) -> Any:
        return merge(await siblings.call_each(siblings.workers, method, **arguments))

    return ask


def _to_all_that_run(merge: Callable[[list[Any]], Any]) -> Rule:
    """For what a worker that has ended neither has nor passes on to the next."""

    async def ask(siblings: Siblings, method: str, arguments: Arguments) -> Any:
        indexes = MAIN, *siblings.ready_workers()
        return merge(list((await siblings.call_running(indexes, method, **arguments)).values()))

    return ask


async def _first_found(siblings: Siblings, method: str, arguments: Arguments) -> Any:
    """The first worker with an answer ends the others' searches, and outweighs their errors."""
    found, errors = list[Any](), list[AenvError]()

    async def ask(index: int) -> None:
        try:
            if answer := await siblings.call(index, method, **arguments):
                found.append(answer)
                nursery.cancel_scope.cancel()
        except AenvError as error:
            errors.append(error)

    async with trio.open_nursery() as nursery:
        for index in siblings.workers:
            nursery.start_soon(ask, index)
    if errors and not found:
        raise errors[0]
    return found[0] if found else None


async def _start(siblings: Siblings, method: str, arguments: Arguments) -> list[Any]:
    errors: list[AenvError] = []

    async def start_on(index: int, share: Sequence[LabelChanges]) -> list[Any]:
        try:
            own = {**arguments, "count": len(share), "labels": share}
            return list(await siblings.call(index, method, **own))
        except AenvError as error:
            errors.extend([error] * len(share))
            return [describe_error(error)] * len(share)

    labels = arguments.get("labels") or [{}] * arguments["count"]
    results = await start_in_shares(
        siblings, labels, start_on, lambda x: x["id"] if isinstance(x, dict) else None
    )
    if len(errors) == len(labels):
        raise errors[0]
    return results


async def _drain(siblings: Siblings, method: str, arguments: Arguments) -> Any:
    await _to_main(siblings, method, arguments)  # First, since a new worker takes after it.
    reports = await siblings.call_each(siblings.workers, method, **arguments)
    return {key: _joined_maps([each[key] for each in reports]) for key in reports[0]}


def _joined_lists(lists: list[list[Any]]) -> list[Any]:
    return list(chain(*lists))


def _joined_maps(maps: list[dict[str, Any]]) -> dict[str, Any]:
    return dict(ChainMap(*maps))


RULES: dict[str, Rule] = {
    **dict.fromkeys(["is_here", "describe", "resume", "taken"], _to_owner),
    **dict.fromkeys(["info", "commit", "grant_quota"], _to_main),
    **dict.fromkeys(["select", "kill_matching"], _to_workers(_joined_lists)),
    **dict.fromkeys(
        ["forget_template", "credentials_changed", "secret_changed", "flush_audit_log"],
        _to_all_that_run(lambda _: None),
    ),
    "count_usage": _to_all_that_run(_joined_lists),
    "metrics": _to_all_that_run(_joined_maps),
    "signer": _first_found,
    "start": _start,
    "discard": lambda siblings, _, arguments: discard(siblings, arguments["sandbox_ids"]),
    "drain": _drain,
}
