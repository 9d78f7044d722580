"""Runs the checks in order, the host's in a child process."""

import multiprocessing
import os
import shutil
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from multiprocessing.connection import Connection

from aenv.cli.doctor import disk, firewall, host, limits, peers, service, snapshots, store
from aenv.cli.doctor.findings import Finding, run_check, skip
from aenv.cli.doctor.scratch import scratch_folder
from aenv.config import GIB, Config
from aenv.errors import HostError


def run_checks(config: Config) -> Generator[Finding, None, None]:
    """Yield the finding of each check. It forks, so call it before any thread starts."""
    failed = set()
    with closing(_check_host(config)) as findings:
        for finding in findings:
            if finding.status == "failed":
                failed.add(finding.check)
            yield finding
    if "home" in failed:
        yield skip("disk", "home")
    else:
        yield run_check("disk", partial(disk.check, config))
    yield run_check("limits", partial(limits.check, config))
    yield run_check("stop", partial(service.check, config))
    yield run_check("forwarding", firewall.check)
    yield (of_store := run_check("store", partial(store.check, config)))
    on_store = {"snapshots": snapshots.check, "secrets": store.check_secrets, "peers": peers.check}
    for name, check in on_store.items():
        if of_store.status == "failed":
            yield skip(name, "store")
        else:
            yield run_check(name, partial(check, config))


def _check_host(config: Config) -> Generator[Finding, None, None]:
    """Run the host's checks in a child. However it ends, its namespaces clean up all it made."""
    with ExitStack() as exits:
        try:
            home = exits.enter_context(scratch_folder(config.home, "home"))
            free = shutil.disk_usage(home).free / GIB
            yield Finding("home", "ok", f"{config.home} has {free:.0f} GiB free")
        except HostError as error:
            home = None
            yield Finding("home", "failed", str(error))
        findings, sender = multiprocessing.Pipe(duplex=False)
        results = host.run_checks(config, home)
        child = multiprocessing.get_context("fork").Process(target=_send, args=(results, sender))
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
