"""The two network links of every guest.

Each guest has a network namespace to itself, so all of them use these same addresses and a
restored guest needs no new configuration. Snapshots contain them, so they can never change.
"""

from dataclasses import dataclass

PREFIX_LENGTH = 30
AGENT_PORT = 49983


@dataclass(frozen=True)
class Nic:
    tap: str
    host_mac: str
    host_address: str
    guest_mac: str
    guest_address: str


# The guest's eth0, which its programs may use or break as they like.
WORKLOAD = Nic("tap0", "02:ae:00:00:00:01", "169.254.0.1", "02:ae:00:00:00:02", "169.254.0.2")
# Inside the guest this one lives in a namespace of the agent's own, out of their reach.
AGENT = Nic("tap1", "02:ae:00:00:01:01", "169.254.1.1", "02:ae:00:00:01:02", "169.254.1.2")

LINKS = (WORKLOAD, AGENT)
