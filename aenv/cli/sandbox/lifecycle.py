"""Commands that start, change and end sandboxes. Each prints the ids that it acted on."""

from collections import defaultdict
from typing import Annotated

import typer

from aenv.cli import options
from aenv.cli.lookup import find_sandbox, find_snapshot
from aenv.cli.options import omit_none, parse_pairs
from aenv.cli.output import plural, print_json, print_status, printable, spinner
from aenv.cli.sandbox import selection
from aenv.cli.sandbox.labels import labels_of_children
from aenv.cli.sandbox.listing import metadata_of
from aenv.cli.sandbox.selection import Action, act_on_each, act_on_selected
from aenv.cli.sandbox.shell import attach
from aenv.cli.sandbox.terminal import is_interactive
from aenv.client.api import ApiError, Client, connect
from aenv.errors import InvalidRequest


def start(
    template: Annotated[
        str | None,
        typer.Argument(
            metavar="TEMPLATE",
            help="A template or a snapshot; by default `base`.",
            autocompletion=options.complete_origins,
        ),
    ] = None,
    cold: Annotated[
        str | None, typer.Option(metavar="IMAGE", help="Boot an image, with no template.")
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Open no shell, as in a pipe.")
    ] = False,
    timeout: options.TimeoutOption = None,
    metadata: options.LabelOption = None,
    env: options.EnvOption = None,
    cpus: options.CpusOption = None,
    memory: options.MemoryOption = None,
    disk: options.DiskOption = None,
    volume: Annotated[
        list[str] | None,
        typer.Option(
            "--volume",
            "-v",
            metavar="NAME:PATH",
            help="Mount NAME or NAME@VERSION; add :ro or :private to share it. May be repeated.",
            autocompletion=options.complete_volumes,
        ),
    ] = None,
    no_internet: Annotated[bool, typer.Option("--no-internet", help="Deny all egress.")] = False,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST", help="Deny all egress but to this; may be repeated."),
    ] = None,
    entrypoint: options.EntrypointOption = False,
    ready_cmd: options.ReadyOption = None,
    systemd: options.SystemdOption = False,
    as_json: options.FullReplyOption = False,
) -> None:
    """Start a sandbox, and open a shell in it."""
    if cold is not None and template is not None:
        raise InvalidRequest("give a template or --cold IMAGE, not both")
    if disk and cold is None:
        raise InvalidRequest("--disk needs --cold; a template's disk is sized when it is built")
    if (entrypoint or ready_cmd or systemd) and cold is None:
        raise InvalidRequest("--entrypoint, --ready-cmd and --systemd need --cold")
    body = omit_none(
        **options.only_true(runEntrypoint=entrypoint, systemd=systemd),
        readyCmd=ready_cmd,
        timeout=timeout,
        metadata=parse_pairs(metadata, "--metadata"),
        envVars=parse_pairs(env, "--env"),
        cpuCount=cpus,
        memoryMB=memory,
        diskSizeMB=disk,
        volumeMounts=[options.parse_mount(each) for each in volume] if volume else None,
        allowInternetAccess=False if no_internet or allow else None,
        network={"allowOut": allow} if allow else None,
    )
    with connect() as client:
        with spinner(f"Starting {cold or template or 'base'}"):
            if cold is not None:
                sandbox = client.call("POST", "/sandboxes-cold", json={**body, "image": cold})
            else:
                body["templateID"] = "base" if template is None else find_snapshot(client, template)
                sandbox = client.call("POST", "/v2/sandboxes", json=body)
        if as_json:
            return print_json(sandbox)
        print(sandbox["sandboxID"], flush=True)
        if not detach and is_interactive():
            raise typer.Exit(attach(client, sandbox))
    return None


def pause(
    ids: options.SandboxesArgument = None,
    metadata: options.FilterOption = None,
    disk_only: options.DiskOnlyOption = False,
) -> None:
    """Save sandboxes to the store, and free their RAM."""

    def act(client: Client, path: str) -> None:
        try:
            client.call("POST", f"{path}/pause", json={"memory": not disk_only})
        except ApiError as error:
            if error.status != 409 or client.call("GET", path)["state"] != "paused":
                raise

    act_on_selected(ids, metadata, "Pausing", act, state="running")


def resume(
    ids: options.SandboxesArgument = None,
    metadata: options.FilterOption = None,
    timeout: options.TimeoutOption = None,
    reboot: Annotated[
        bool, typer.Option("--reboot", help="Boot from the disk, and drop the saved memory.")
    ] = False,
) -> None:
    """Let paused sandboxes go on where they were."""
    body = omit_none(timeout=timeout, memory=False if reboot else None)
    # Connecting leaves a running sandbox as it is, which would be no reboot.
    route = "resume" if reboot else "connect"
    act_on_selected(ids, metadata, "Resuming", _post(route, body), state="paused")


def timeout(
    sandbox: options.SandboxArgument,
    duration: Annotated[
        int,
        typer.Argument(
            metavar="DURATION", parser=options.parse_seconds, help="From now, like 90s or 2h."
        ),
    ],
) -> None:
    """Set how much longer a sandbox runs."""
    act_on_each([sandbox], "Setting the deadline of", _post("timeout", {"timeout": duration}))


def rm(
    ids: options.SandboxesArgument = None,
    metadata: options.FilterOption = None,
    discard_writes: Annotated[
        bool, typer.Option("--discard-writes", help="Leave their volumes as last committed.")
    ] = False,
) -> None:
    """End sandboxes for good, running or paused."""
    selection.require_one_way(ids, metadata)
    if ids:
        discard = omit_none(discardWrites=discard_writes or None)
        return act_on_each(
            ids, "Ending", lambda client, path: client.call("DELETE", path, params=discard)
        )
    if discard_writes:
        raise typer.BadParameter("--discard-writes takes ids, and no --metadata")
    query = {"metadata": options.metadata_filter(metadata)}
    with connect() as client, spinner("Ending all that match"):
        reply = client.call("DELETE", "/sandboxes", params=query)
    for sandbox_id in reply["sandboxIDs"]:
        print(sandbox_id)
    return selection.require_all_nodes(client)


def fork(
    sandbox: options.SandboxArgument,
    count: Annotated[
        int | None, typer.Option("--count", "-n", metavar="N", min=1, help="Copies; by default 1.")
    ] = None,
    metadata: options.LabelOption = None,
    each: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B,...", help="A label with a value for each; may be repeated."),
    ] = None,
    index: Annotated[
        str | None, typer.Option(metavar="KEY", help="A label that numbers them, from 0.")
    ] = None,
    timeout: options.TimeoutOption = None,
    spread: Annotated[bool, typer.Option("--spread", help="Share them among the nodes.")] = False,
    as_json: options.FullReplyOption = False,
) -> None:
    """Start copies of a running sandbox, processes and all."""
    labels = labels_of_children(count, metadata, each, index)
    body = omit_none(count=len(labels), timeout=timeout, spread=spread or None)
    if any(labels):
        body["metadata"] = labels
    with connect() as client:
        source = find_sandbox(client, sandbox)
        with spinner(f"Forking {source}"):
            results = client.call("POST", f"/sandboxes/{source}/fork", json=body)
    children = [result["sandbox"] for result in results if "sandbox" in result]
    if as_json:
        print_json(children)
    else:
        for child in children:
            print(child["sandboxID"])
    failures = defaultdict(list)
    for own, result in zip(labels, results, strict=True):
        if "error" in result:
            failures[printable(result["error"]["message"])].append(own)
    for message, failed in failures.items():
        print_status(f"aenv: {plural(len(failed), 'fork')} of {len(labels)} failed: {message}")
        for own in failed if each or index else ():
            print_status(f"  {metadata_of({'metadata': own})}")
    if failures:
        raise typer.Exit(1)


def _post(route: str, body: object) -> Action:
    return lambda client, path: client.call("POST", f"{path}/{route}", json=body)
