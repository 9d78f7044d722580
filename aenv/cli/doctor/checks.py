"""Runs the checks in order, the host's in a child process. Also checks the store."""

import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import trio

from aenv.cli.doctor import disk, firewall, host, limits, peers, service, snapshots
from aenv.cli.doctor.findings import Finding, run_check, skip
from aenv.config import GIB, Config
from aenv.errors import HostError
from aenv.storage.encryption import Encryption
from aenv.storage.records import KeyCheck
from aenv.storage.stores.conditional_writes import require_conditional_writes
from aenv.storage.stores.locations import open_store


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
    yield (store := run_check("store", partial(check_store, config)))
    on_store = {"snapshots": snapshots.check, "secrets": check_secrets, "peers": peers.check}
    for name, check in on_store.items():
        if store.status == "failed":
            yield skip(name, "store")
        else:
            yield run_check(name, partial(check, config))


def _check_host(config: Config) -> Generator[Finding, None, None]:
    """Run the host's checks in a child. However it ends, its namespaces clean up all it made."""
    with ExitStack() as exits:
        try:
            home = exits.enter_context(_scratch_folder(config.home, "home"))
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


async def check_store(config: Config) -> str:
    """Check the store as a node does at its start."""
    location = config.store_location
    if "://" in location:
        await require_conditional_writes(open_store(location))
    else:
        with _scratch_folder(Path(location), "store") as folder:
            await require_conditional_writes(open_store(str(folder)))
    return f"{location} answers, and enforces conditional writes"


async def check_secrets(config: Config) -> str:
    """Check that this node could use the store's secrets."""
    location = config.store_location
    # Opening a directory would make a store of it.
    may_have_any = "://" in location or await trio.Path(location, KeyCheck.folder).exists()
    if may_have_any and await Encryption(config, open_store(location)).check():
        return "the node has the key that the store's secrets are encrypted with"
    return "the store has none yet"


@contextmanager
def _scratch_folder(wanted: Path, setting: str) -> Iterator[Path]:
    """Make a temporary folder in `wanted`, or in its nearest parent so as not to create it."""
    with ExitStack() as exits:
        try:
            nearest = next(filter(Path.exists, [wanted, *wanted.parents]))
            name = exits.enter_context(tempfile.TemporaryDirectory(prefix=".doctor-", dir=nearest))
        except OSError as error:
            fix = "use `sudo`, or " if isinstance(error, PermissionError) else ""
            raise HostError(
                f"cannot write in {wanted}: {error.strerror}; "
                f"{fix}set `{setting}` to another folder"
            ) from None
        yield Path(name)
