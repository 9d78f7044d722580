"""Checks that a node outlasts a stop: it is given the time, and its home is kept."""

import logging
import math
import re
import subprocess
from pathlib import Path

import psutil

from aenv.config import Config
from aenv.sandbox.machine import CAPTURE_TIMEOUT

# Beyond `stop_timeout`: for captures, and then for writing to the home what the store did not take.
STOP_MARGIN = 2 * round(CAPTURE_TIMEOUT)
SYSTEMCTL_TIMEOUT = 10.0

_PROPERTIES = "LoadState,TimeoutStopUSec,KillMode,LimitNOFILE,TasksMax"
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 604800, "month": 2629800, "y": 31557600}
_IN_MEMORY = "tmpfs", "ramfs"
_TEMPORARY = *_IN_MEMORY, "overlay"

log = logging.getLogger(__name__)


async def check(config: Config) -> str:
    needed = config.stop_timeout + STOP_MARGIN
    if (kind := _file_system_of(config.home)) in _TEMPORARY:
        log.warning(
            "%s is on %s, which a reboot or a new container empties, with the sandboxes that a "
            "stop could not commit; set `home` to a folder on a disk, or mount a volume there",
            *(config.home, kind),
        )
    if kind in _IN_MEMORY and config.sleep_after:
        log.warning("a guest that sleeps there frees no memory, so guests may wait for it for ever")
    if not (unit := read_unit()):
        return f"whatever stops the node must wait {needed} s before it kills it"
    if _parse_time_span(allowed := unit["TimeoutStopUSec"]) < needed:
        log.warning(
            "systemd kills the node after %s, with its sandboxes; lower `stop_timeout`, or set "
            "`TimeoutStopSec=%d` with `systemctl edit aenv`",
            *(allowed, needed),
        )
    if unit["KillMode"] == "control-group":
        log.warning(
            "systemd ends the VMMs before the node can save them; "
            "set `KillMode=mixed` with `systemctl edit aenv`"
        )
    return f"a stop needs up to {needed} s, and the service allows {allowed}"


def read_unit() -> dict[str, str]:
    """Return some properties of aenv.service, or none if this host has no such service."""
    command = ["systemctl", "show", f"--property={_PROPERTIES}", "aenv.service"]
    try:
        shown = subprocess.run(command, capture_output=True, text=True, timeout=SYSTEMCTL_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired):
        return {}
    unit = dict(re.findall(r"^(\w+)=(.*)", shown.stdout, re.MULTILINE))
    return unit if unit.get("LoadState") == "loaded" else {}


def _parse_time_span(text: str) -> float:
    """Parse what systemd prints, such as "1min 30s". Parts of a second count as nothing."""
    parts = re.findall(r"([\d.]+)([a-z]+)", text)
    return sum(float(n) * _SECONDS.get(unit, 0) for n, unit in parts) if parts else math.inf


def _file_system_of(path: Path) -> str | None:
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    path = path.resolve()
    return next((kinds[each] for each in (path, *path.parents) if each in kinds), None)
