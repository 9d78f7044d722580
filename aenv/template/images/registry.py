"""Pulls an image from a registry with skopeo, which handles authentication and redirects.

Its image proxy hands out one blob at a time, as a pipe. So only missing layers are downloaded,
and they flow to the unpacker without touching the node or its disk.
"""

import base64
import io
import json
import os
import re
import shutil
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import (
    ExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from pathlib import Path
from typing import Any, NamedTuple

import trio

from aenv.config import KIB, MIB, Config
from aenv.errors import (
    AenvError,
    Forbidden,
    HostError,
    InvalidRequest,
    NotFound,
    TooLarge,
    Unavailable,
)
from aenv.image_names import DOCKER_HUB, Login, Name, is_loopback
from aenv.tasks import first_error, time_limit
from aenv.template.images.formats import (
    MAX_DOCUMENT_SIZE,
    PLATFORM,
    Descriptor,
    Image,
    Manifest,
)
from aenv.template.images.unpacker.request import Interrupted
from aenv.vm.isolation.child_processes import Child, Launcher

REPLY_TIMEOUT = 180.0  # skopeo itself waits out several 429s.
MAX_REPLY_SIZE = 64 * KIB
MAX_REASON_LENGTH = 600

_LOGIN_PLACES = "HOME", "DOCKER_CONFIG", "REGISTRY_AUTH_FILE", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"


class RegistryUnavailable(Unavailable):
    """The registry, and not the store, is what failed."""


# skopeo gives only text. The first row that matches it says what went wrong.
_CAUSES: list[tuple[str, type[AenvError], str]] = [
    (r"error getting credentials", HostError, "the node's credential helper failed"),
    (r"no image found in", InvalidRequest, f"it has no version for the platform {PLATFORM}"),
    (r"corrupted blob|digest.* not match|expected \d+ bytes", InvalidRequest, "it is damaged"),
    (r"(status|code)[^\"]*\b(429|5\d\d)\b|too ?many ?requests", Interrupted, "the registry failed"),
    (r"\bEOF\b|connection reset|timeout|stream error", Interrupted, "the connection broke"),
    (
        r"unauthorized|denied|authentication required|username/password|code[^\"]*\b40[13]\b",
        Forbidden,
        "the registry refused access: the credentials are wrong or missing, or the image unknown",
    ),
    (r"(manifest|name|blob) unknown|not found|code[^\"]*\b404\b", NotFound, "it was not found"),
    (r"HTTP response to HTTPS|x509", InvalidRequest, "TLS failed; see insecure_registries"),
    (r"dial tcp|pinging", RegistryUnavailable, "the registry cannot be reached"),
    (r"", InvalidRequest, "it cannot be pulled"),
]


class _Reply(NamedTuple):
    value: Any
    pipe: int
    pipe_id: int


class _Skopeo(NamedTuple):
    """Starts skopeo with the settings and the credentials for one registry."""

    launcher: Launcher
    registries: str
    auth_file: Path | None
    login: str | None
    use_node_logins: bool

    async def spawn(self, *words: str, stdin: int | None = None, to: int | None = None) -> Child:
        """`to` is a descriptor for its standard output."""
        with ExitStack() as files:
            passed = [files.enter_context(_memory_file(self.registries))]
            command = ["skopeo", f"--registries-conf=/proc/self/fd/{passed[0]}", *words]
            if self.login:
                passed.append(files.enter_context(_memory_file(self.login)))
                command.append(f"--authfile=/proc/self/fd/{passed[1]}")
            elif self.auth_file:
                command.append(f"--authfile={self.auth_file}")
            if not self.use_node_logins:  # Even with `--authfile`, skopeo falls back to these.
                command = ["env", *(f"{name}=/nonexistent" for name in _LOGIN_PLACES), *command]
            if to is not None:
                passed.append(to)
                command = ["sh", "-c", f'exec "$@" >/proc/self/fd/{to}', "sh", *command]
            return await self.launcher.spawn(command, stdin=stdin, pass_fds=passed)


class RegistryImage:
    def __init__(
        self, name: Name, channel: trio.socket.SocketType, proxy: Child, skopeo: _Skopeo
    ) -> None:
        self._name = name
        self._channel = channel
        self._proxy = proxy
        self._skopeo = skopeo
        self._handle: int

    async def describe(self) -> Image:
        with time_limit(REPLY_TIMEOUT, _timed_out()):
            await self._call("Initialize")
            self._handle = (await self._call("OpenImage", f"docker://{self._name}")).value
            digest, manifest = await self._read("GetManifest")
            blob = Manifest.parse(manifest, "manifest").config
            # GetFullConfig would drop Docker's additions, such as HEALTHCHECK and ONBUILD.
            try:
                _, configuration = await self._read("GetBlob", blob.digest, blob.size)
            except NotFound:  # The proxy has converted Docker's format, and names its own result.
                configuration = await self._inspect(digest)
        return Image.parse(digest, manifest, configuration)

    @asynccontextmanager
    async def stream(self, blob: Descriptor) -> AsyncIterator[int]:
        """Open a blob as the reading end of a pipe, which is fed during the block."""
        async with self._pipe("GetBlob", blob.digest, blob.size) as reply:
            yield reply.pipe

    async def _inspect(self, digest: str) -> bytes:
        reading, writing = os.pipe()
        async with trio.lowlevel.FdStream(reading) as stream:
            with io.FileIO(writing, "w"):
                words = "inspect", "--config", "--raw", f"docker://{self._name.at(digest)}"
                child = await self._skopeo.spawn(*words, to=writing)
            try:
                content = await _read_document(stream)
                await child.ended.wait()
            finally:
                await child.kill()
        if child.returncode:
            raise _classify_error(child.output, self._name)
        return content

    async def _read(self, method: str, *args: object) -> tuple[Any, bytes]:
        async with (
            self._pipe(method, *args) as reply,
            trio.lowlevel.FdStream(os.dup(reply.pipe)) as stream,
        ):
            return reply.value, await _read_document(stream)

    @asynccontextmanager
    async def _pipe(self, method: str, *args: object) -> AsyncIterator[_Reply]:
        with time_limit(REPLY_TIMEOUT, _timed_out()):
            reply = await self._call(method, self._handle, *args)
        try:
            with first_error():
                async with trio.open_nursery() as nursery:
                    # This is what closes the pipe after its last byte, or tells why it ended early.
                    nursery.start_soon(self._call, "FinishPipe", reply.pipe_id)
                    yield reply
        finally:
            os.close(reply.pipe)

    async def _call(self, method: str, *args: object) -> _Reply:
        try:
            await self._channel.send(json.dumps({"method": method, "args": args}).encode())
            packet, passed, _, _ = await self._channel.recvmsg(
                MAX_REPLY_SIZE, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC
            )
            reply = json.loads(packet)
        except (OSError, ValueError):
            await self._proxy.kill()
            raise HostError(f"skopeo failed: {self._proxy.output[-MAX_REASON_LENGTH:]}") from None
        if not reply["success"]:
            raise _classify_error(reply["error"], self._name)
        pipe = memoryview(passed[0][2]).cast("i")[0] if passed else -1
        return _Reply(reply["value"], pipe, reply["pipeid"])


@asynccontextmanager
async def open_registry_image(
    launcher: Launcher, config: Config, name: Name, login: Login | None, *, use_node_logins: bool
) -> AsyncIterator[RegistryImage]:
    if shutil.which("skopeo") is None:
        raise HostError("the program skopeo is not on PATH; run `apt-get install skopeo`")
    file = config.registry_credentials if use_node_logins else None
    if file and not await trio.Path(file).is_file():
        raise HostError(f"registry_credentials names {file}, which is not a file")
    registries = registries_conf(config, name.registry)
    if use_node_logins and (store := await _credential_store(file)):
        registries = f'credential-helpers = ["containers-auth.json", "{store}"]\n{registries}'
    auths = _auth_file(name.registry, login) if login else None
    skopeo = _Skopeo(launcher, registries, file, auths, use_node_logins)
    ours, theirs = trio.socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            proxy = await skopeo.spawn("experimental-image-proxy", stdin=theirs.fileno())
        try:
            yield RegistryImage(name, ours, proxy, skopeo)
        finally:
            await proxy.kill()


async def _credential_store(file: Path | None) -> str | None:
    """Read Docker's `credsStore`. skopeo itself knows only the helpers in `credHelpers`."""
    folder = os.environ.get("DOCKER_CONFIG") or await trio.Path("~/.docker").expanduser()
    with suppress(OSError, ValueError, AttributeError):  # skopeo reports a file that is broken.
        text = await trio.Path(file or Path(folder, "config.json")).read_bytes()
        if re.fullmatch(r"[\w.-]+", store := str(json.loads(text).get("credsStore") or "")):
            return store
    return None


async def _read_document(stream: trio.lowlevel.FdStream) -> bytes:
    content = bytearray()
    while chunk := await stream.receive_some(MIB):
        content += chunk
        if len(content) > MAX_DOCUMENT_SIZE:
            raise TooLarge(f"its description is over {MAX_DOCUMENT_SIZE // MIB} MiB")
    return bytes(content)


def registries_conf(config: Config, registry: str) -> str:
    """Write skopeo's TOML for one registry: its mirrors, and which of them may skip TLS."""

    def table(title: str, location: str) -> str:
        host = location.partition("/")[0]
        insecure = is_loopback(host) or host in config.insecure_registries
        return (
            f"[[{title}]]\nlocation = {json.dumps(location)}\ninsecure = {json.dumps(insecure)}\n"
        )

    pairs = (mirror.rpartition("=") for mirror in config.registry_mirrors)
    mirrors = [location for of, _, location in pairs if (of or DOCKER_HUB) == registry]
    return table("registry", registry) + "".join(table("registry.mirror", m) for m in mirrors)


def _classify_error(text: str, name: Name) -> AenvError:
    # A name may hold any word or number, and must not be taken for a cause.
    bare = re.sub(rf"\S*{re.escape(name.repository)}\b\S*/\S*|\S+/\S*\"|sha256:\w+", "", text)
    bare = re.sub(r"reading manifest \S+ in \S+|docker://\S+", "", bare)
    _, kind, cause = next(row for row in _CAUSES if re.search(row[0], bare, re.IGNORECASE))
    return kind(f"{cause} ({' '.join(text.split())[:MAX_REASON_LENGTH]})")


def _timed_out() -> Unavailable:
    return RegistryUnavailable(f"the registry did not answer within {REPLY_TIMEOUT:.0f} s")


def _auth_file(registry: str, login: Login) -> str:
    secret = f"{login.username}:{login.password}".encode(errors="replace")
    return json.dumps({"auths": {registry: {"auth": base64.b64encode(secret).decode()}}})


@contextmanager
def _memory_file(text: str) -> Iterator[int]:
    """Put text in an anonymous file that never reaches a disk."""
    with open(os.memfd_create("skopeo"), "w") as file:
        file.write(text)
        file.flush()
        yield file.fileno()
