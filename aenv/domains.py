"""Domain names, and the patterns of them that egress rules use. No I/O."""

import re
from collections.abc import Container

MAX_LENGTH = 253

# The last label has a letter first, which sets a name apart from any spelling of an address.
_NAME = re.compile(r"([a-z0-9_-]{1,63}\.)*[a-z][a-z0-9_-]{0,62}")


def looks_like_domain(entry: str) -> bool:
    """Tell the domains in a valid allow-list from its addresses and networks."""
    return ":" not in entry and entry.rpartition(".")[2][:1] not in tuple("0123456789")


def parse_name(text: str) -> str | None:
    """Return a name in lower case and without a final dot, or None if it is none."""
    name = text.removesuffix(".").lower()
    return name if text.isascii() and len(name) <= MAX_LENGTH and _NAME.fullmatch(name) else None


def parse_pattern(text: str) -> str | None:
    """As `parse_name`, for a name that may begin with `*.`."""
    name = parse_name(text.removeprefix("*."))
    return name and ("*." + name if text.startswith("*.") else name)


def best_match(name: str, patterns: Container[str]) -> str | None:
    """Find the name itself, or else the longest wildcard. `*.a.b` does not match `a.b`."""
    candidate, rest = name, name
    while candidate not in patterns:
        if not (rest := rest.partition(".")[2]):
            return None
        candidate = f"*.{rest}"
    return candidate
