"""The calls for a volume's files. Those that copy show their progress."""

import posixpath
import stat
import tarfile
from collections.abc import Sequence
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from aenv.cli.locations import CONTENTS, Location, receive
from aenv.cli.output import transfer_bar
from aenv.client.api import ApiError, Client, Json, segment
from aenv.client.archives.packing import END_OF_ARCHIVE, Packer, coalesce
from aenv.errors import InvalidRequest


class Owner(NamedTuple):
    uid: int
    gid: int


class Content:
    def __init__(self, client: Client, volume: str) -> None:
        self._client = client
        self._route = f"/volumecontent/{segment(volume)}"

    def describe(self, path: str) -> Json:
        """Describe a path. A link at its end is not followed."""
        entry: Json = self._client.call("GET", f"{self._route}/path", params={"path": path})
        return entry

    def type_of(self, path: str) -> str | None:
        try:
            return str(self.describe(path)["type"])
        except ApiError as error:
            if error.status != 404:
                raise
        return None

    def list_folder(self, path: str) -> list[Json]:
        return list(self._client.call("GET", f"{self._route}/dir", params={"path": path}))

    def upload(
        self, packers: Sequence[Packer], folder: str, owner: Owner | None, *, title: str
    ) -> None:
        """Send them all into a folder as one archive, which makes one version."""
        blocks = chain(*(each.entries() for each in packers), [END_OF_ARCHIVE])
        query = {"path": folder, **(owner._asdict() if owner else {})}
        with transfer_bar(title, lambda: sum(each.measure() for each in packers)) as count:
            content = count(coalesce(blocks))
            self._client.call("PUT", f"{self._route}/archive", params=query, content=content)

    def download(self, source: Location, folder: Path, new_name: str) -> None:
        parent, name = source.split()
        path = parent if name == CONTENTS else posixpath.join(parent, name)
        entry = self.describe(path)
        archive = self._client.download(f"{self._route}/archive", path=path)
        if entry["type"] == "directory":  # Its archive has only what is in it.
            archive, name = chain([_header_of_folder(entry)], archive), CONTENTS
        elif name == CONTENTS:
            raise InvalidRequest(f"{source.path} is not a folder")
        size = entry["size"] if entry["type"] == "file" else None
        with transfer_bar(source.path, lambda: size) as count:
            receive(count(archive), name, folder, new_name)


def _header_of_folder(entry: Json) -> bytes:
    header = tarfile.TarInfo(CONTENTS)
    header.type, header.mode = tarfile.DIRTYPE, entry["mode"]
    if entry["path"] == "/":  # It is open to every user of a sandbox, but not to those here.
        header.mode &= ~(stat.S_IWGRP | stat.S_IWOTH)
    header.mtime = datetime.fromisoformat(entry["mtime"]).timestamp()
    return header.tobuf(tarfile.GNU_FORMAT)
