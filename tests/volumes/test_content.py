"""The routes of a volume's files: odd input, failures, archives, and a running writer."""

import gzip
import hashlib
import os
import socket
import tarfile
from contextlib import contextmanager

import psutil
import pytest
from e2b import Volume

from aenv.config import MIB
from tests.support.harness import eventually, run
from tests.volumes.archives import archive_of, contents_of, folder, hard_link, member, symlink

pytestmark = pytest.mark.vm


class Content:
    """Plain requests for a volume's content, with its token."""

    def __init__(self, node, volume):
        self.node, self.name, self.url = node, volume.name, f"/volumecontent/{volume.volume_id}"
        self.headers = {"X-API-Key": "", "Authorization": f"Bearer {volume.token}"}

    def ask(self, route, path, content=None, headers=(), **query):
        method, kind = route.split()
        options = {"params": {"path": path, **query}, "headers": self.headers | dict(headers)}
        return self.node.api.request(method, f"{self.url}/{kind}", content=content, **options)

    def call(self, *arguments, **options):
        reply = self.ask(*arguments, **options)
        assert reply.is_success, reply.text
        return reply

    def paths(self, top="/"):
        return [each["path"] for each in self.call("GET dir", top, depth=10_000).json()]

    def version(self):
        return self.node.api.get(f"/volumes/{self.name}").json()["version"]

    @contextmanager
    def half_sent(self, kind, path, body):
        """Send the first half of an upload, and hang up at the block's end."""
        head = f"PUT {self.url}/{kind}?path={path} HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Authorization: {self.headers['Authorization']}\r\nContent-Length: {len(body)}"
        with socket.create_connection(("127.0.0.1", self.node.port)) as connection:
            connection.sendall(f"{head}\r\n\r\n".encode() + body[: len(body) // 2])
            yield


@pytest.fixture(scope="module")
def volume(node):
    """One for all tests, each of which keeps to a folder of its own."""
    created = node.api.post("/volumes", json={"name": "content"}).json()
    yield Content(node, Volume.connect(created["volumeID"]))
    node.api.delete("/volumes/content").raise_for_status()


def test_bad_requests_name_their_cause_and_change_nothing(volume):
    links = symlink("out", "/etc"), symlink("up", "../../../.."), symlink("loop", "loop")
    volume.call("PUT archive", "/bad", archive_of(folder("dir"), member("file", b"text"), *links))
    before = volume.paths(), volume.version()
    for route, path, query, status, cause in [
        ("PUT file", "/bad/../../x", {}, 400, "leaves the volume"),
        ("GET file", "../etc/passwd", {}, 400, "leaves the volume"),
        ("GET file", "/bad/out/passwd", {}, 404, "does not exist"),
        ("GET file", "/bad/up/etc/passwd", {}, 404, "does not exist"),
        ("GET file", "/bad/loop", {}, 400, "symbolic links"),
        ("PUT file", "/a\0b", {}, 400, "NUL"),
        ("PUT file", "/new/" + "é" * 128, {}, 400, "over 255 bytes"),
        ("PUT file", "/a" * 2048, {}, 400, "limited to 4095 bytes"),
        ("PUT file", "/bad/dir", {}, 400, "is a directory"),
        ("PUT file", "/bad/new/", {}, 400, "ends in '/'"),
        ("PUT file", "/bad/file/x", {}, 400, "not a directory"),
        ("PUT file", "/bad/file", {"force": False}, 409, "exists"),
        ("PUT file", "/bad/file", {"mode": 0o10000}, 400, "invalid mode"),
        ("PUT file", "/bad/file", {"uid": -1}, 400, "invalid uid"),
        ("GET file", "/bad/dir", {}, 400, "is a directory"),
        ("GET dir", "/bad/file", {}, 400, "not a directory"),
        ("GET dir", "/bad", {"depth": 0}, 400, "invalid depth"),
        ("POST dir", "/bad/dir", {}, 409, "exists"),
        ("POST dir", "/bad/a/b", {}, 404, "`force` makes it"),
        ("POST dir", "/bad/file", {"force": True}, 400, "not a directory"),
        ("DELETE path", "/bad/..", {}, 400, "root of a volume"),
        ("DELETE path", "/bad/gone", {}, 404, "does not exist"),
    ]:
        reply = volume.ask(route, path, **query)
        assert (reply.status_code, type(reply.json()["code"])) == (status, str), reply.text
        assert cause in reply.json()["message"]
    assert (volume.paths(), volume.version()) == before
    assert volume.call("GET file", "/bad/up/bad/file").content == b"text"
    refused = volume.ask("GET dir", "/", headers={"Authorization": "Bearer vol_"})
    assert (refused.status_code, refused.json()["code"]) == (401, "unauthenticated")


def test_ranges_and_gzip(volume):
    volume.call("PUT file", "/digits", gzip.compress(b"0123456789"), {"Content-Encoding": "gzip"})
    for asked, expected in {
        "bytes=2-4": (206, "bytes 2-4/10", b"234"),
        "bytes=-2": (206, "bytes 8-9/10", b"89"),
        "bytes=10-": (416, "bytes */10", b""),
    }.items():
        reply = volume.ask("GET file", "/digits", headers={"Range": asked})
        assert (reply.status_code, reply.headers["content-range"], reply.content) == expected


def test_an_archive_comes_back_as_it_went_in(volume):
    packed = archive_of(
        folder("empty", mode=0o700),
        folder("a", mode=0o2550),
        folder(deep := "a/" + "d" * 200),
        member(f"{deep}/caf\udce9\n", os.urandom(MIB + 1), mode=0o755),
        hard_link("a/same", f"{deep}/caf\udce9\n"),
        symlink("link", f"/{deep}"),
        *(member(f"small{number}", b"x" * number) for number in range(100)),
        form=tarfile.PAX_FORMAT,
    )
    before = volume.version()
    for _ in range(2):  # The second replaces the first.
        reply = volume.call("PUT archive", "/copy/of", packed, uid=7)
        assert reply.json() == {"files": 103, "bytes": MIB + 1 + sum(range(100))}
    assert volume.version() == before + 2
    returned = volume.call("GET archive", "/copy/of").content
    expected = contents_of(packed)
    assert contents_of(returned) == expected | {"a/same": expected[f"{deep}/caf\udce9\n"]}
    assert len(returned) < 2 * MIB  # The hard link is no copy.
    listed = volume.call("GET dir", "/copy", depth=9).json()
    assert {(each["uid"], each["gid"]) for each in listed} == {(7, 1000)}
    assert "caf\ufffd\n" in [each["name"] for each in listed]
    for name in "link", "small9":
        alone = volume.call("GET archive", f"/copy/of/{name}").content
        assert contents_of(alone) == {name: expected[name]}


@pytest.mark.slow
def test_a_hostile_archive_puts_nothing_outside_its_folder(volume):
    volume.call("PUT archive", "/hostile", archive_of(folder("outside"), folder("in/dir")))
    for cause, *members in [
        ("has '..'", member("../outside/x")),
        ("is absolute", member("/hostile/outside/x")),
        ("has '..'", hard_link("x", "../outside/x")),
        ("is a link", symlink("link", "../outside"), member("link/x")),
        ("is a link", symlink("link", "../outside"), folder("link", mode=0)),
        ("is a directory", symlink("dir", "../outside")),
        ("no file, folder or link", member("null", type=tarfile.CHRTYPE)),
        ("empty or too long", symlink("x", "")),
        ("without a name", member(".")),
        ("impossible time", member("x", mtime=1 << 80)),
    ]:
        reply = volume.ask("PUT archive", "/hostile/in", archive_of(*members))
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text
    assert volume.paths("/hostile/outside") == []
    assert volume.paths("/hostile/in") == ["/hostile/in/dir"]


def test_under_a_running_writer(node, new_volume):
    """The writer sees each write at once, and none that is cut off or does not fit."""
    volume = Content(node, new_volume(sizeMB=16))
    sandbox = node.create(volume_mounts={"/data": volume.name})
    run(sandbox, "cd /data; echo own > own; mkfifo pipe; mkdir tmp; ln -s /etc/passwd link")
    run(sandbox, "mount --bind /etc /data/tmp", user="root")
    assert volume.call("GET file", "/own").content == b"own\n"
    assert volume.paths() == ["/link", "/own", "/pipe", "/tmp"]
    assert contents_of(volume.call("GET archive", "/").content).keys() == {"link", "own", "tmp"}
    assert volume.ask("GET file", "/link").status_code == 404
    assert all("a pipe" in volume.ask(f"{x} file", "/pipe").text for x in ("GET", "PUT"))
    volume.call("PUT file", "/link", b"replaced")
    assert run(sandbox, "cat /data/link; grep -c replaced /etc/passwd || true") == "replaced0"

    def used():
        return int(run(sandbox, "df --output=used -m /data | tail -1"))

    before = volume.paths(), volume.version()
    for path in "/own", "/new/file":
        with volume.half_sent("file", path, bytes(12 * MIB)):
            eventually(lambda: used() >= 5, "the upload to arrive")
        eventually(lambda: used() < 5, "its room to be freed")
    full = volume.ask("PUT file", "/own", bytes(20 * MIB))
    assert full.status_code == 507
    assert f"volume '{volume.name}' is full" in full.text and "aenv volume grow" in full.text
    assert (volume.paths(), volume.version()) == before
    assert run(sandbox, "cat /data/own") == "own"

    with node.create(volume_mounts={"/data": f"{volume.name}:ro"}) as reader:
        assert run(reader, "cat /data/link") == "replaced"  # It was committed.


@pytest.mark.slow
def test_an_upload_that_is_cut_off_leaves_the_old_file(volume):
    volume.call("PUT file", "/cut/file", b"old")
    large = bytes(32 * MIB)  # More than the sockets hold, so the node is at work on it.
    with volume.half_sent("file", "/cut/file", large):
        pass
    with volume.half_sent("archive", "/cut", archive_of(member("file", large))):
        pass
    volume.call("PUT file", "/cut/last", b"")
    assert volume.paths("/cut") == ["/cut/file", "/cut/last"]
    assert volume.call("GET file", "/cut/file").content == b"old"


@pytest.mark.slow
def test_a_file_larger_than_any_buffer_or_guest_is_streamed(node, volume):
    block, sent, received = os.urandom(MIB), hashlib.sha256(), hashlib.sha256()
    processes, peak = [psutil.Process(pid) for pid in {node.pid, *node.workers()}], 0

    def memory():
        return sum(each.memory_info().rss for each in processes)

    def chunks():
        nonlocal peak
        for number in range(400):
            sent.update(chunk := number.to_bytes(8) + block)
            peak = max(peak, memory())
            yield chunk

    before = memory()
    assert volume.call("PUT file", "/large", chunks()).json()["size"] == 400 * (MIB + 8)
    with node.api.stream("GET", f"{volume.url}/file?path=/large") as reply:
        for chunk in reply.iter_bytes(MIB):
            received.update(chunk)
            peak = max(peak, memory())
    assert received.digest() == sent.digest()
    assert peak - before < 100 * MIB


@pytest.mark.slow
def test_a_tree_that_is_too_deep_is_refused_and_can_be_removed(volume):
    volume.call("POST dir", "/deep" + "/d" * 501, force=True)
    assert len(volume.paths("/deep/d")) == 500
    assert "over 500 levels" in volume.ask("GET dir", "/deep", depth=501).text
    volume.call("DELETE path", "/deep")
    assert volume.ask("GET path", "/deep").status_code == 404
