"""The small parsers: a guest's accounts, names, paths, headers, tokens and a store's URL."""

import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from unittest.mock import AsyncMock

import trio
from pydantic import ValidationError

from aenv.api.audience import audience_of_head
from aenv.api.control.network import Network
from aenv.api.control.paging import Paged
from aenv.api.control.volume_content.paths import volume_path
from aenv.api.envd.file_headers import parse_metadata, parse_range
from aenv.api.envd.rpc import parse_username
from aenv.errors import HostError, InvalidRequest, Unauthenticated, Unsupported
from aenv.image_names import Name, is_loopback
from aenv.sandbox.egress import policy_of
from aenv.sandbox.masking import mask, values_of
from aenv.sandbox.volumes.mounts import VolumeReference
from aenv.storage.stores.bucket import BucketUrl
from aenv.teams import DEFAULT_TEAM
from aenv.template.names import Reference
from aenv.vm.guest.accounts import MAX_GROUPS, Accounts
from aenv.vm.guest.text import to_guest
from aenv.vm.network.rules import Diversion, Egress, slot_rules
from fuzz.inputs import choose

ALL = Diversion(True, True, True, (), True)
FILE_SIZE = 1000


def _accounts(text: str) -> None:
    """Parse a user, /etc/passwd and /etc/group, with a form feed between them."""
    spec, passwd, group, *_ = [*text.split("\f"), "", ""]
    accounts = Accounts(passwd.encode("latin-1"), group.encode("latin-1"))
    user = accounts.user(spec)
    assert len(user.groups) <= MAX_GROUPS
    assert all(0 <= number < (1 << 32) - 1 for number in (user.uid, user.gid, *user.groups))
    assert to_guest(user.resolve("~/file")).startswith(b"/")
    assert accounts.user_name(user.uid) and accounts.group_name(user.gid)


def _image_name(text: str) -> None:
    name = Name.parse(text)
    is_loopback(name.registry)
    assert str(name).isascii() and str(name)[0] != "-"  # It goes on a command line.


def _template_name(text: str) -> None:
    assert Reference.parse(text).id_in(DEFAULT_TEAM).isalnum()


def _range(text: str) -> None:
    if wanted := parse_range(text, FILE_SIZE):
        assert 0 <= wanted.start < wanted.stop <= FILE_SIZE


def _metadata(text: str) -> None:
    lines = (line.partition(b":") for line in text.encode("latin-1").split(b"\n"))
    metadata = parse_metadata((name, value) for name, _, value in lines)
    assert all(value.isprintable() for value in metadata.values())


def _store_url(text: str) -> None:
    assert ".." not in BucketUrl.parse(text).prefix.split("/")


def _words(rules: str) -> set[str]:
    return set(re.split(r"[\s\d.,;:/]+", rules))


def _network(text: str) -> None:
    """Whatever the API accepts must become a policy, and rules without a word of the user's."""
    with suppress(ValidationError, Unsupported):
        network, services = Network.model_validate_json(text), AsyncMock(permits=lambda _: True)
        policy = policy_of(trio.run(network.settings, None, services))
        assert _words(slot_rules(policy.firewall)) <= _words(slot_rules(Egress(diversion=ALL)))


def _volume_path(text: str) -> None:
    path = volume_path(text)
    assert path == posixpath.normpath(path) == volume_path(path) and path.startswith("/")


def _mount(text: str) -> None:
    reference = VolumeReference.parse(text)
    assert not (reference.version and reference.mode == "rw")


def _masked_output(text: str) -> None:
    """Mask a variable's value in a command's output, with a form feed between the two."""
    value, _, output = text.partition("\f")
    values, printed = values_of({"A": value}), output.encode("latin-1")
    for kept in (mask(printed, values, 0, len(printed)) or b"").split(b"${A}"):
        assert not any(each in kept for each in values)


PARSERS: dict[str, Callable[[str], object]] = {
    "accounts": _accounts,
    "image-name": _image_name,
    "template-name": _template_name,
    "range": _range,
    "metadata": _metadata,
    "authorization": parse_username,
    "page-token": lambda text: Paged(nextToken=text).after,
    "store-url": _store_url,
    "network": _network,
    "volume-path": _volume_path,
    "mount": _mount,
    "masked-output": _masked_output,
    "request-head": lambda text: audience_of_head(text.encode("latin-1")),
}


def check(data: bytes) -> None:
    parse, text = choose([*PARSERS.values()], data)
    with suppress(InvalidRequest, Unauthenticated, HostError):
        parse(text.decode("latin-1"))
