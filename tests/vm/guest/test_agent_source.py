"""The parts of the C agent that can be checked without a VM."""

import re
from pathlib import Path

import aenv.vm
from aenv.vm.guest import PROTOCOL_VERSION
from aenv.vm.network.nics import AGENT_PORT, LINKS

SOURCE = Path(aenv.vm.__file__).parent / "agent"


def test_it_agrees_with_the_node() -> None:
    network = (SOURCE / "network.c").read_text()
    for link in LINKS:
        wired = link.host_mac, link.host_address, link.guest_mac, link.guest_address
        assert ", ".join(f'"{each}"' for each in wired) in network
    assert f"AGENT_PORT = {AGENT_PORT}," in network
    assert f"PROTOCOL_VERSION = {PROTOCOL_VERSION} " in (SOURCE / "agent.h").read_text()


def test_every_call_is_documented() -> None:
    page = (Path(__file__).parents[3] / "docs/internals/agent.md").read_text()
    calls = re.findall(r"CALL\((\w+)\),", (SOURCE / "calls.c").read_text())
    assert calls
    assert [name for name in calls if f"`{name}`" not in page] == []
