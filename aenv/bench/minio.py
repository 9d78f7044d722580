"""An S3 store for the benchmark: MinIO on loopback, and a relay that simulates a slow link."""

import logging
import math
import os
import secrets
import shutil
import socket
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import boto3
import trio
from botocore.config import Config

from aenv.bench.context import NotRun
from aenv.bench.node import kill_process
from aenv.config import KIB
from aenv.errors import HostError
from aenv.storage.stores.bucket import DEFAULT_REGION, FAILURES
from aenv.tasks import first_error, gather

LOOPBACK = "127.0.0.1"
BUCKET = "bench"
CHUNK = 64 * KIB
START_TIMEOUT = 300.0
SLOW_RATE, SLOW_ROUND_TRIP = 20e6, 0.030
SLOW_LINK = f"{SLOW_RATE / 1e6:.0f} MB/s and {SLOW_ROUND_TRIP * 1e3:.0f} ms"

log = logging.getLogger(__name__)


class Minio(NamedTuple):
    port: int
    slow_port: int  # The same server, through the relay.
    environment: dict[str, str]  # For a node.


def require_minio() -> str:
    if program := shutil.which("minio") or shutil.which(Path(sys.prefix, "sdks/minio/bin/minio")):
        return program
    raise NotRun("it needs `minio` on PATH, or from scripts/install-sdks")


def find_minio() -> str | None:
    try:
        return require_minio()
    except NotRun as reason:
        log.warning("not run: %s", reason)
        return None


def store_url(port: int, prefix: str = "aenv") -> str:
    return f"s3://{BUCKET}/{prefix}?region={DEFAULT_REGION}&endpoint=http://{LOOPBACK}:{port}"


@asynccontextmanager
async def run_minio(program: str, folder: Path, base: Mapping[str, str]) -> AsyncIterator[Minio]:
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    user, password = "bench", secrets.token_hex(16)
    settings = {"HOME": str(folder), "PATH": os.defpath}
    settings |= {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password}
    settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    command = [program, "server", str(folder), "--address", f"{LOOPBACK}:{port}"]
    client = boto3.Session(user, password, region_name=DEFAULT_REGION).client(
        "s3", endpoint_url=f"http://{LOOPBACK}:{port}", config=Config(proxies={})
    )
    log_file = folder.with_suffix(".log")
    with log_file.open("w") as output:
        process = await trio.lowlevel.open_process(
            command, env=settings, stdout=output, stderr=output
        )
    try:
        deadline = trio.current_time() + START_TIMEOUT
        while True:
            try:
                await trio.to_thread.run_sync(partial(client.create_bucket, Bucket=BUCKET))
                break
            except FAILURES as error:
                if trio.current_time() > deadline:
                    raise HostError(f"MinIO makes no bucket: {error}") from error
            with trio.move_on_after(0.1):
                await process.wait()
                raise HostError(f"MinIO did not start:\n{log_file.read_text()}")
        # No setting of the operator's may lead a node to a real bucket.
        variables = {k: v for k, v in base.items() if not k.startswith("AWS_")}
        variables |= {"AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": password}
        async with _run_relay(port) as slow_port:
            yield Minio(port, slow_port, variables | {"AWS_EC2_METADATA_DISABLED": "true"})
    finally:
        await kill_process(process)


class _Link:
    """One direction of a slow network link that all connections share."""

    _free_at = -math.inf

    async def forward(self, source: trio.SocketStream, target: trio.SocketStream) -> None:
        # Room for more than is ever in flight, or the delay would throttle as well.
        sender, in_flight = trio.open_memory_channel[tuple[float, bytes]](32)

        async def receive() -> None:
            with sender:
                while chunk := await source.receive_some(CHUNK):
                    start = max(self._free_at, trio.current_time())
                    self._free_at = start + len(chunk) / SLOW_RATE
                    await sender.send((self._free_at + SLOW_ROUND_TRIP / 2, chunk))

        async def deliver() -> None:
            async for due, chunk in in_flight:
                await trio.sleep_until(due)
                await target.send_all(chunk)
            await target.send_eof()

        await gather([receive, deliver])


@asynccontextmanager
async def _run_relay(port: int) -> AsyncIterator[int]:
    """Provide another port, which reaches the same server over a slow link."""
    up, down = _Link(), _Link()

    async def relay(client: trio.SocketStream) -> None:
        with suppress(trio.BrokenResourceError):
            async with await trio.open_tcp_stream(LOOPBACK, port) as server:
                upload = partial(up.forward, client, server)
                await gather([upload, partial(down.forward, server, client)])

    listeners = await trio.open_tcp_listeners(0, host=LOOPBACK)
    with first_error():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.serve_listeners, relay, listeners)
            yield listeners[0].socket.getsockname()[1]
            nursery.cancel_scope.cancel()
