"""Reads the value of a `RUN --mount`. No I/O."""

import csv
import posixpath
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from aenv.client.dockerfile.parser import parse_switch
from aenv.copy_rules import clean

SECRETS_FOLDER = "/run/secrets"

_ALIASES = {"dst": "target", "destination": "target", "src": "source"}
_ALIASES |= {"readonly": "ro", "readwrite": "rw"}
_SWITCHES = {"ro", "rw", "required"}
_OPTIONS = {
    "bind": {"target", "source", "from", "ro", "rw"},
    "cache": {"target", "id", "sharing", "mode", "uid", "gid", "ro", "rw"},
    "tmpfs": {"target", "size", "ro", "rw"},
    "secret": {"target", "source", "id", "env", "required", "mode", "uid", "gid", "ro"},
}


class ParsedMount(NamedTuple):
    fields: dict[str, Any]  # Those of a `build_plan.Mount`, but for its source.
    origin: str | None  # The stage or image that a bind mount is from.
    is_required: bool


def parse_mount(text: str, expand: Callable[[str], str], workdir: str) -> ParsedMount:
    options = _options(text, expand)
    kind = options.pop("type", "bind").lower()
    if kind not in _OPTIONS:
        raise ValueError(f"RUN --mount=type={kind} is not supported")
    if unknown := options.keys() - _OPTIONS[kind]:
        raise ValueError(f"the option {min(unknown)} of RUN --mount=type={kind} is not supported")
    if options.get("sharing", "shared").lower() not in ("shared", "private", "locked"):
        raise ValueError("sharing is shared, private or locked")

    target = options.get("target")
    fields: dict[str, Any] = {"type": kind, "writable": kind in ("cache", "tmpfs")}
    if kind == "secret":
        name = options.get("source") or options.get("id") or posixpath.basename(target or "")
        if not name:
            raise ValueError("a secret needs an id or a target")
        fields |= {"id": name, "env": options.get("env", "")}
        target = target or (None if "env" in options else f"{SECRETS_FOLDER}/{name.split('/')[-1]}")
    elif not target:
        raise ValueError(f"RUN --mount=type={kind} needs a target")
    elif kind == "cache":
        fields["id"] = options.get("id") or posixpath.normpath(target)
    elif kind == "bind":
        fields["path"] = clean(options.get("source", "/"))
    fields["target"] = target and clean(posixpath.join(workdir, target))
    for name, value in options.items():
        if name in ("ro", "rw"):
            fields["writable"] = parse_switch(name, value) == (name == "rw")
        elif name in ("uid", "gid", "mode", "size"):
            fields[name] = _number(name, value)
    is_required = parse_switch("required", options.get("required", "false"))
    return ParsedMount(fields, options.get("from") or None, is_required)


def _options(text: str, expand: Callable[[str], str]) -> dict[str, str]:
    options = {}
    for option in next(csv.reader([text.replace("\n", " ")]), []):
        name, equals, value = option.partition("=")
        name = _ALIASES.get(name.lower(), name.lower())
        if not equals and name not in _SWITCHES:
            raise ValueError(f"the option {name} of RUN --mount should read {name}=VALUE")
        options[name] = (value if name == "from" else expand(value)) if equals else "true"
    return options


def _number(name: str, text: str) -> int:
    if name == "size" and (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)i?b?", text.lower())):
        return int(float(size[1]) * (1 << 10 * " kmgt".index(size[2] or " ")))
    if not re.fullmatch("[0-7]+" if name == "mode" else "[0-9]+", text):
        raise ValueError(f"{text!r} is not a valid {name}")
    return int(text, 8 if name == "mode" else 10)
