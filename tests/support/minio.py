"""A real MinIO, which `scripts/install-sdks` installs."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.harness import WAIT_TIMEOUT, eventually, free_port

PROGRAM = Path(sys.prefix) / "sdks/minio/bin/minio"
BUCKET = "aenv"


class Minio:
    """A server with one bucket. It can be stopped, and started again with its objects."""

    def __init__(self, folder, host="127.0.0.1", port=None):
        self.folder = folder
        self.host, self.port = host, port or free_port()
        self.endpoint = f"http://{host}:{self.port}"
        self.process = None
        self._user, self._password = "tests", secrets.token_hex(16)
        # What a node needs in its environment.
        self.variables = {
            "AWS_ACCESS_KEY_ID": self._user,
            "AWS_SECRET_ACCESS_KEY": self._password,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.client = boto3.Session(self._user, self._password, region_name="us-east-1").client(
            "s3",
            endpoint_url=self.endpoint,
            config=Config(retries={"total_max_attempts": 1}, proxies={}),
        )

    def url(self, prefix="store", endpoint=None):
        """The URL for `--store`. Each prefix is a store of its own."""
        return f"s3://{BUCKET}/{prefix}?region=us-east-1&endpoint={endpoint or self.endpoint}"

    def start(self):
        assert PROGRAM.exists(), "MinIO is not installed; run scripts/install-sdks"
        self.folder.mkdir(parents=True, exist_ok=True)
        settings = {
            "HOME": str(self.folder),
            "PATH": os.defpath,
            "MINIO_ROOT_USER": self._user,
            "MINIO_ROOT_PASSWORD": self._password,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        command = [PROGRAM, "server", self.folder / "data", "--address", f"{self.host}:{self.port}"]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, env=settings, stdout=log, stderr=log)
        eventually(self._has_bucket, "MinIO")
        return self

    def stop(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait(WAIT_TIMEOUT)

    def copy_in(self, directory_store, prefix="store"):
        """Upload a directory store, without the leases and node state of the nodes that used it."""
        for path in directory_store.rglob("*"):
            key = path.relative_to(directory_store).as_posix()
            if path.is_file() and not key.startswith((".", "leases/", "holdings/")):
                self.client.put_object(Bucket=BUCKET, Key=f"{prefix}/{key}", Body=path.read_bytes())

    def sizes(self, prefix="store"):
        """The size of every object, by its key below the prefix."""
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=BUCKET, Prefix=f"{prefix}/"
        )
        found = (each for page in pages for each in page.get("Contents", ()))
        return {each["Key"].removeprefix(f"{prefix}/"): each["Size"] for each in found}

    def _has_bucket(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(BotoCoreError, ClientError):
            with suppress(self.client.exceptions.BucketAlreadyOwnedByYou):
                self.client.create_bucket(Bucket=BUCKET)
            return True
        return False


@pytest.fixture(scope="session")
def shared_minio(tmp_path_factory):
    server = Minio(tmp_path_factory.mktemp("minio")).start()
    yield server
    server.stop()
    shutil.rmtree(server.folder)


@pytest.fixture
def minio(shared_minio, monkeypatch):
    """The server that tests share, each under its own prefix. The AWS variables are set for it."""
    for name, value in shared_minio.variables.items():
        monkeypatch.setenv(name, value)
    if shared_minio.process.poll() is not None:
        shared_minio.start()
    return shared_minio
