"""The order of the checks, and where each runs."""

import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from aenv.cli.doctor import firewall, host, peers
from aenv.cli.doctor.findings import Finding, examine, skip
from aenv.config import GIB, Config
from aenv.errors import HostError
from aenv.storage.stores.conditional_writes import require_conditional_writes
from aenv.storage.stores.locations import open_store


def check_up(config: Config) -> Generator[Finding, None, None]:
    """Call before any thread starts."""
    yield from _examine_host(config)
    yield examine("forwarding", firewall.check)
    yield (of_store := examine("store", partial(check_store, config)))
    if of_store.status == "failed":
        yield skip("peers", "store")
    else:
        yield examine("peers", partial(peers.check, config))


def _examine_host(config: Config) -> Iterator[Finding]:
    """In a child, whose namespaces take all that it makes with them, however it ends."""
    with ExitStack() as exits:
        try:
            home = exits.enter_context(_scratch_folder(config.home, "home"))
            free = shutil.disk_usage(home).free / GIB
            yield Finding("home", "ok", f"{config.home} has {free:.0f} GiB free")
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


async def check_store(config: Config) -> str:
    """Check the store as a node does at its start."""
    location = config.store_location
    if "://" in location:
        await require_conditional_writes(open_store(location))
    else:
        with _scratch_folder(Path(location), "store") as folder:
            await require_conditional_writes(open_store(str(folder)))
    return f"{location} answers, and enforces conditional writes"


@contextmanager
def _scratch_folder(wanted: Path, setting: str) -> Iterator[Path]:
    """A new one in the folder that `setting` names, or in the nearest above that exists."""
    with ExitStack() as exits:
        try:
            nearest = next(filter(Path.exists, [wanted, *wanted.parents]))
            name = exits.enter_context(tempfile.TemporaryDirectory(prefix=".doctor-", dir=nearest))
        except OSError as error:
            mend = "use `sudo`, or " if isinstance(error, PermissionError) else ""
            raise HostError(
                f"cannot write in {wanted}: {error.strerror}; "
                f"{mend}set `{setting}` to another folder"
            ) from None
        yield Path(name)
