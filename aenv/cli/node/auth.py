"""`aenv auth` and `aenv rotate-key`."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from aenv.cli.options import JsonOption, parse_seconds
from aenv.cli.output import plural, print_json, print_status, printable, wants_json, warn
from aenv.client.api import CONNECT_TIMEOUT, connect
from aenv.client.login import Login, find_login, login_file, read_ca_file, read_saved, save
from aenv.errors import HostError, InvalidRequest

MAX_INPUT = 64 << 10


def auth(
    url: Annotated[
        str | None,
        typer.Argument(metavar="URL", help="The node's; or `-`, to read `aenv env`'s output."),
    ] = None,
    ca_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An authority to trust, such as its ca.pem.")
    ] = None,
    forget: Annotated[bool, typer.Option("--forget", help="Delete what was saved.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Save a node's URL and key, or check the ones in use.

    The key is asked for, or read from standard input.
    """
    if (forget and url) or (ca_file and not url):
        raise InvalidRequest("--ca-file needs a URL, and --forget takes none")
    if forget:
        return _forget()
    login = _read_login(url, ca_file) if url else find_login()
    with connect(login, timeout=CONNECT_TIMEOUT) as client:
        nodes = client.list_nodes()
        team = client.list_all("/teams", paged=False)[0]["name"] if nodes is None else None
    if url:
        save(login)
        login = login._replace(url_origin=str(login_file()), key_origin=str(login_file()))
        if names := [name for name in ("E2B_API_URL", "E2B_API_KEY") if os.environ.get(name)]:
            warn(f"variables win over what is saved; run `unset {' '.join(names)}`")
    if wants_json(as_json):
        origins = {"urlFrom": login.url_origin, "keyFrom": login.key_origin}
        about = {"team": team} if nodes is None else {"nodeCount": len(nodes)}
        return print_json({"url": login.url, **origins, **about})
    where = " and ".join(dict.fromkeys([login.url_origin, login.key_origin]))
    more = f"which is team {team}'s" if nodes is None else f"and has {plural(len(nodes), 'node')}"
    print(printable(f"{login.url} accepts the key, {more}."))
    return print(printable(f"{'Saved in' if url else 'From'} {where}"))


def _read_login(url: str, ca_file: Path | None) -> Login:
    if not sys.stdin.isatty():
        text = sys.stdin.buffer.read(MAX_INPUT).decode("utf-8-sig", errors="replace")
    elif url != "-":
        text = typer.prompt("API key", hide_input=True, err=True)
    else:
        text = ""
    exported = dict(re.findall(r"(E2B_API_URL|E2B_API_KEY)='?([^'\s]+)", text))
    if url == "-" and "E2B_API_URL" not in exported:
        raise InvalidRequest("standard input names no node; use `sudo aenv env | aenv auth -`")
    return Login(
        url=(exported["E2B_API_URL"] if url == "-" else url).strip().rstrip("/"),
        key=exported.get("E2B_API_KEY", text).strip(),
        url_origin="the URL",
        key_origin="the input",
        ca_pem=read_ca_file(ca_file) if ca_file else None,
    )


def _forget() -> None:
    try:
        login_file().unlink()
        print_status(f"Deleted {login_file()}")
    except FileNotFoundError:
        print_status("Nothing was saved.")
    except OSError as error:
        raise HostError(f"cannot delete {login_file()}: {error.strerror}") from None


def rotate_key(
    grace: Annotated[
        int | None,
        typer.Option(
            metavar="DURATION", parser=parse_seconds, help="How long the old key still works."
        ),
    ] = None,
) -> None:
    """Replace the administrator's key everywhere: eval "$(aenv rotate-key)"."""
    with connect() as client:
        key = client.call("POST", "/api-key", json={"graceSeconds": grace or 0})["apiKey"]
    print(f"export E2B_API_KEY={key}", flush=True)
    if (saved := read_saved()) and saved.key == client.login.key:
        save(saved._replace(key=key))
