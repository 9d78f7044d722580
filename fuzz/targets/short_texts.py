"""The small parsers: a guest's accounts, names, headers, tokens and a store's URL."""

from collections.abc import Callable
from contextlib import suppress

from aenv.api.control.paging import Paged
from aenv.api.envd.file_headers import parse_metadata, parse_range
from aenv.api.envd.rpc import parse_username
from aenv.errors import HostError, InvalidRequest, Unauthenticated
from aenv.image_names import Name, is_loopback
from aenv.storage.stores.bucket import BucketUrl
from aenv.template.names import Reference
from aenv.vm.guest.accounts import MAX_GROUPS, Accounts
from aenv.vm.guest.text import to_guest
from fuzz.inputs import choose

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
    assert Reference.parse(text).template_id.isalnum()


def _range(text: str) -> None:
    if wanted := parse_range(text, FILE_SIZE):
        assert 0 <= wanted.start < wanted.stop <= FILE_SIZE


def _metadata(text: str) -> None:
    lines = (line.partition(b":") for line in text.encode("latin-1").split(b"\n"))
    metadata = parse_metadata((name, value) for name, _, value in lines)
    assert all(value.isprintable() for value in metadata.values())


def _store_url(text: str) -> None:
    assert ".." not in BucketUrl.parse(text).prefix.split("/")


PARSERS: dict[str, Callable[[str], object]] = {
    "accounts": _accounts,
    "image-name": _image_name,
    "template-name": _template_name,
    "range": _range,
    "metadata": _metadata,
    "authorization": parse_username,
    "page-token": lambda text: Paged(nextToken=text).after,
    "store-url": _store_url,
}


def check(data: bytes) -> None:
    parse, text = choose([*PARSERS.values()], data)
    with suppress(InvalidRequest, Unauthenticated, HostError):
        parse(text.decode("latin-1"))
