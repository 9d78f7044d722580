"""Checks that the host's firewall lets guests' packets through. It only reads."""

import json
import re
import shutil
import subprocess
from pathlib import Path

from aenv.errors import HostError
from aenv.vm.network.links import chains_that_drop_forwarding

_LEGACY_TABLES = Path("/proc/net/ip_tables_names")
# How nftables and iptables name each direction.
_DIRECTIONS = {"iifname": "-i", "oifname": "-o"}


async def check() -> str:
    if shutil.which("nft") is None:
        raise HostError("cannot read the firewall; run `apt-get install nftables`")
    if _output("nft", "list", "tables") is None:
        raise HostError("cannot read the firewall; use `sudo`, or run `modprobe nf_tables`")
    fixes = {chain: _nftables_fixes(chain) for chain in chains_that_drop_forwarding()}
    fixes |= _legacy_fixes()
    if closed := [chain for chain in fixes if fixes[chain]]:
        commands = "".join(f"\n  {command}" for chain in closed for command in fixes[chain])
        raise HostError(
            f"forwarded packets are dropped in `{'` and `'.join(closed)}`, as Docker and ufw "
            "arrange, so guests reach no other host; run these, and add them to what sets up "
            f"your firewall:{commands}"
        )
    if fixes:
        return f"the links aenv* are spared the policy of drop in `{'` and `'.join(fixes)}`"
    return "no chain drops forwarded packets by default"


def _nftables_fixes(chain: str) -> list[str]:
    family, table, name = chain.split(" ", 2)
    # The whole table, because Docker and ufw each have a chain of their own for such rules.
    listing = json.loads(_output("nft", "--json", "list", "table", family, table) or "{}")
    rules = [each["rule"]["expr"] for each in listing.get("nftables", ()) if "rule" in each]
    rules = [[step for step in rule if "counter" not in step] for rule in rules]
    missing = [key for key in _DIRECTIONS if _accepting(key) not in rules]
    if (table, name) == ("filter", "FORWARD"):  # iptables cannot read what nft adds to its tables.
        return [_iptables_rule("iptables", _DIRECTIONS[key]) for key in missing]
    return [f"nft 'insert rule {chain} {key} \"aenv*\" accept'" for key in missing]


def _accepting(key: str) -> list[dict[str, object]]:
    match = {"op": "==", "left": {"meta": {"key": key}}, "right": "aenv*"}
    return [{"match": match}, {"accept": None}]


def _legacy_fixes() -> dict[str, list[str]]:
    # Asking for the table would make it, so first see that it is there.
    if not _LEGACY_TABLES.exists() or "filter" not in _LEGACY_TABLES.read_text().split():
        return {}
    rules = _output("iptables-legacy", "--list-rules") or ""
    if "-P FORWARD DROP" not in rules:
        return {}
    flags = [f for f in _DIRECTIONS.values() if not re.search(rf" {f} aenv\+ -j ACCEPT", rules)]
    return {"legacy FORWARD": [_iptables_rule("iptables-legacy", flag) for flag in flags]}


def _iptables_rule(program: str, flag: str) -> str:
    return f"{program} -I FORWARD {flag} 'aenv+' -j ACCEPT"


def _output(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
