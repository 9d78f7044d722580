"""The order of the checks, and where each runs."""

import multiprocessing
import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection

from aenv.cli.doctor import firewall, host, peers, store
from aenv.cli.doctor.findings import Finding, examine, skip
from aenv.cli.doctor.scratch import scratch_folder
from aenv.config import Config
from aenv.errors import HostError


def check_up(config: Config) -> Generator[Finding, None, None]:
    """Call before any thread starts."""
    yield from _examine_host(config)
    yield examine("forwarding", firewall.check)
    yield (of_store := examine("store", partial(store.check, config)))
    if of_store.status == "failed":
        yield skip("peers", "store")
    else:
        yield examine("peers", partial(peers.check, config))


def _examine_host(config: Config) -> Iterator[Finding]:
    """In a child, whose namespaces take all that it makes with them, however it ends."""
    with ExitStack() as exits:
        try:
            home = exits.enter_context(scratch_folder(config.home, "home"))
            yield Finding("home", "ok", host.describe_home(config.home, home))
        except HostError as error:
            home = None
            yield Finding("home", "failed", str(error))
        findings, sender = multiprocessing.Pipe(duplex=False)
        examined = host.examine_all(config, home)
        child = multiprocessing.get_context("fork").Process(target=_send, args=(examined, sender))
        with sender:
            child.start()
        exits.callback(child.join)
        exits.callback(child.kill)
        with findings, suppress(EOFError):
            while True:
                yield findings.recv()
        child.join()
        if child.exitcode:
            yield Finding("host", "failed", f"its checks broke off with status {child.exitcode}")


def _send(findings: Iterator[Finding], sender: Connection) -> None:
    os.setsid()  # Ctrl-C is for the parent, which then kills this.
    for finding in findings:
        sender.send(finding)
