"""Finds and saves the URL and the API key of the node to talk to."""

import json
import os
import platform
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from aenv.errors import HostError

_LOGIN_HINT = "Name a node with `aenv auth URL`, or set E2B_API_URL and E2B_API_KEY."


class Login(NamedTuple):
    url: str
    key: str
    url_origin: str  # Where each came from, for the user to know what to change.
    key_origin: str
    ca_pem: str | None = None  # Certificates to trust, in PEM.


def can_host() -> bool:
    """Whether a node can run here. The markers in pyproject.toml omit its libraries elsewhere."""
    return (sys.platform, platform.machine()) == ("linux", "x86_64")


def login_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "aenv", "auth.json")


def find_login() -> Login:
    """Use the SDKs' variables, or else what `aenv auth` saved, or else the node on this host."""
    url, key = (os.environ.get(name, "").strip() for name in ("E2B_API_URL", "E2B_API_KEY"))
    if url and key:
        return Login(url, key, "E2B_API_URL", "E2B_API_KEY", _saved_ca_pem(url))
    saved = read_saved()
    if saved and url.rstrip("/") in ("", saved.url):  # Its key must go to no other node.
        return saved._replace(key=key, key_origin="E2B_API_KEY") if key else saved
    if url:
        raise HostError("E2B_API_URL is set but E2B_API_KEY holds no key; `aenv env` prints both")
    return _local_login()


def read_saved() -> Login | None:
    path = login_file()
    try:
        fields = json.loads(path.read_bytes())
        login = Login(fields["url"], fields["key"], str(path), str(path), fields.get("authority"))
        if all(isinstance(each, str) for each in (login.url, login.key, login.ca_pem or "")):
            return login
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise HostError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        pass
    raise HostError(f"{path} is damaged; replace it with `aenv auth URL`")


def save(login: Login) -> None:
    path = login_file()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, scratch = tempfile.mkstemp(dir=path.parent)  # Its mode is 0600 from the start.
        with open(descriptor, "w") as file:
            json.dump({"url": login.url, "key": login.key, "authority": login.ca_pem}, file)
        Path(scratch).replace(path)
    except OSError as error:
        raise HostError(f"cannot write {path}: {error.strerror}") from None


def read_ca_file(path: Path) -> str:
    try:
        return path.read_text(encoding="ascii", errors="ignore")
    except OSError as error:
        raise HostError(f"cannot read the certificates in {path}: {error.strerror}") from None


def _saved_ca_pem(url: str) -> str | None:
    try:
        saved = read_saved()
    except HostError:  # The variables are enough.
        return None
    return saved.ca_pem if saved and saved.url == url.rstrip("/") else None


def _local_login() -> Login:
    if not can_host():
        raise HostError(f"no node is known\n{_LOGIN_HINT}")
    from aenv.config import load_config
    from aenv.home import read_client_variables

    home = load_config().home
    try:
        variables = read_client_variables(home)
    except HostError as error:
        if isinstance(error.__context__, PermissionError):
            raise HostError(
                f"only root may read the key in {home}\n"
                "Keep a copy of it with `sudo aenv env | aenv auth -`."
            ) from None
        raise HostError(f"{error}\n{_LOGIN_HINT}") from None
    bundle = variables.get("SSL_CERT_FILE")
    ca_pem = read_ca_file(Path(bundle)) if bundle else None
    return Login(variables["E2B_API_URL"], variables["E2B_API_KEY"], str(home), str(home), ca_pem)
