"""Counts the host resources that a node holds, to find leaks."""

import os
import re
import socket
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from aenv.vm import linux
from aenv.vm.isolation.child_processes import RUN_FOLDER
from tests.support.harness import cgroups_of, descriptors


def count_resources(node, cgroup):
    """Count by kind, leaving out clients' connections, which come and go."""
    proc = Path(f"/proc/{node.pid}")
    held = Counter(processes=len(psutil.Process(node.pid).children(recursive=True)))
    held["mounts"] = len((proc / "mounts").read_text().splitlines())
    held["run files"] = len(os.listdir(f"{proc}/root{RUN_FOLDER}"))  # noqa: PTH208
    held["scratch files"] = len(list((node.home / "scratch").iterdir()))
    held["cgroups"] = len(list(cgroup.glob("*/cgroup.procs"))) if cgroup else 0
    clients = {f"socket:[{x.split()[9]}]" for x in (proc / "net/tcp").read_text().splitlines()}
    own = {node.pid, *node.workers()}
    for owner, pid in *(("node", pid) for pid in own), ("block server", node.block_server()):
        kinds = (_kind(target) for target in descriptors(pid) if target not in clients)
        held.update(f"{owner}: {kind}" for kind in kinds)
    for path in (path for pid in own for path in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(OSError):
            if str(path.readlink()).startswith("net:"):
                with path.open("rb") as namespace, linux.inside("net", namespace.fileno()):
                    held["links"] += len(socket.if_nameindex())
    return held


def parent_cgroup(vmm):
    """The cgroup of all of a node's VMMs, or None on a host that has no cgroups for them."""
    parent = cgroups_of(vmm)["pids"].parent
    return parent if parent.name.startswith("aenv-") else None


def host_network_objects():
    """The nftables tables and the links of this network namespace, which a node adds to."""
    tables = subprocess.check_output(["nft", "list", "tables"], text=True).splitlines()
    return {*tables, *(name for _, name in socket.if_nameindex())}


def _kind(target):
    return re.sub(r"\[\d+\]|#\d+|[0-9a-f]{8,}", "", target)
