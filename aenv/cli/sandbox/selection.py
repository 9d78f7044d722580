"""Acts on the sandboxes that the user names, by their ids or by their labels."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed

import typer

from aenv.cli.lookup import SandboxFinder, for_each
from aenv.cli.options import metadata_filter
from aenv.cli.output import plural, print_status, spinner
from aenv.client.api import Client, connect
from aenv.errors import AenvError, InvalidRequest

MAX_CONCURRENT = 16

Action = Callable[[Client, str], object]  # Takes the path of a sandbox.


def require_one_way(ids: list[str] | None, metadata: list[str] | None) -> None:
    if bool(ids) == bool(metadata):
        raise InvalidRequest("name the sandboxes either by their ids or with --metadata KEY=VALUE")


def act_on_selected(
    ids: list[str] | None,
    metadata: list[str] | None,
    title: str,
    act: Action,
    state: str | None = None,
) -> None:
    """Print the id of each that succeeds. Labels select only among those in `state`."""
    require_one_way(ids, metadata)
    if ids:
        return act_on_each(ids, title, act)
    with connect() as client:
        found = client.list_all("/v2/sandboxes", state=state, metadata=metadata_filter(metadata))
        failures = _act_at_once(client, [each["sandboxID"] for each in found], title, act)
    if not found:
        print_status(f"No {state} sandbox matches." if state else "No sandbox matches.")
    if failures:
        print_status(f"aenv: {failures:,} of {plural(len(found), 'sandbox', 'sandboxes')} failed")
    require_all_nodes(client)
    if failures:
        raise typer.Exit(1)
    return None


def act_on_each(texts: list[str], title: str, act: Action) -> None:
    with connect() as client:
        sandboxes = SandboxFinder(client)

        def one(text: str) -> None:
            sandbox_id = sandboxes.find(text)
            with spinner(f"{title} {sandbox_id}"):
                act(client, f"/sandboxes/{sandbox_id}")
            print(sandbox_id, flush=True)

        for_each(texts, one)


def require_all_nodes(client: Client) -> None:
    if nodes := client.unreachable_nodes:
        raise AenvError(f"some nodes did not answer ({nodes})\nTry again for their sandboxes.")


def _act_at_once(client: Client, ids: list[str], title: str, act: Action) -> int:
    """Report each result as it comes, and return how many failed."""
    pool, failures = ThreadPoolExecutor(MAX_CONCURRENT), 0
    try:
        pending = {pool.submit(act, client, f"/sandboxes/{each}"): each for each in ids}
        with spinner(f"{title} {plural(len(ids), 'sandbox', 'sandboxes')}"):
            for done in as_completed(pending):
                try:
                    done.result()
                except AenvError as error:
                    print_status(f"aenv: {pending[done]}: {error}")
                    failures += 1
                else:
                    print(pending[done], flush=True)
    finally:
        pool.shutdown(cancel_futures=True)  # After Ctrl-C, begin no more.
    return failures
