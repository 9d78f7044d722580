"""The addresses on which a guest listens, from the text of /proc/net/tcp and tcp6. No I/O."""

import re
from ipaddress import ip_address

MAX_ADDRESSES = 8


def listening_addresses(table: bytes, port: int) -> list[str]:
    row = rb"^ *\d+: ([0-9A-F]{8}|[0-9A-F]{32}):%04X [0-9A-F:]+ 0A " % port
    found = list(dict.fromkeys(re.findall(row, table, re.MULTILINE)))
    return [_address(bytes.fromhex(each.decode())) for each in found[:MAX_ADDRESSES]]


def is_loopback(host: str) -> bool:
    address = ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _address(words: bytes) -> str:
    """The kernel prints each 32 bits as a little-endian number."""
    return str(ip_address(b"".join(words[at : at + 4][::-1] for at in range(0, len(words), 4))))
