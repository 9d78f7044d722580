"""Write the valid inputs that each search begins from: python -m fuzz.seeds"""

import gzip
import json
import ssl
import stat
import struct
import tarfile
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import dns.message
import dns.rrset
import msgpack
import zstandard

from aenv.api.envd.envelopes import encode_envelope
from aenv.errors import SandboxEnded
from aenv.p2p import rpc
from aenv.p2p.gossip.protocol import Gossip
from aenv.storage.layers.runs import BLOCK_SIZE
from aenv.template.images.formats import digest_of
from aenv.vm.guest.wire import encode
from fuzz import CORPUS, HERE
from fuzz.targets import (
    agent_replies,
    egress_dns,
    egress_peers,
    ext4_diff,
    peer_messages,
    short_texts,
)

Seeds = dict[str, bytes]

FIXTURE_STORE = HERE.parent / "tests" / "compatibility" / "formats" / "store"
DOCKERFILE = rb"""# escape=\
ARG BASE=debian A
FROM --platform=$TARGETPLATFORM ${BASE:-x}:12 AS one
ARG A B="b $A"
ENV C=${A#o*} D='d' \
    E="${PATH:+/bin:$PATH}" F=${A/one/1} G=${A%%t?o}
SHELL ["/bin/sh", "-c"]
WORKDIR /app/$C
USER user:users
COPY --chown=1:1 --chmod=0755 a "b c" /d/
ADD ["e", "/f"]
COPY <<-ONE <<'TWO' /g/
	$B
	ONE
$B
TWO
RUN <<END
#!/usr/bin/env python3
END
RUN ["echo", "\u00e9"]
EXPOSE 80
ENTRYPOINT ["run"]
CMD it
"""


def _chosen(options: Iterable[str], seeds: Seeds) -> Seeds:
    """Prefix each seed with the byte that chooses the option of its name."""
    return {name: bytes([number]) + seeds[name] for number, name in enumerate(options)}


def _entry(name: str, content: bytes = b"", **fields: Any) -> bytes:
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    for field, value in fields.items():
        setattr(entry, field, value)
    header = entry.tobuf(tarfile.PAX_FORMAT if entry.pax_headers else tarfile.GNU_FORMAT)
    return header + content + bytes(-len(content) % tarfile.BLOCKSIZE)


def _json(value: object) -> bytes:
    return json.dumps(value).encode()


def _agent_requests() -> Seeds:
    spawn = "spawn", ["/bin/sh"], ["sh", "-c", "x" * 300], ["A=b"], ["/"], 0, 0, [4, 70000], 2
    return {
        "spawn": b"aspib\0" + encode((*spawn, 80, 24, 1 << 40, b"label"))[4:],
        "input": b"asi?b\0" + encode(("input", 42, True, b"a\0b"))[4:],
        "dial": b"aslii\0" + msgpack.packb(("dial", ["::1"] * 16, -129, -1 << 40)),
    }


def _agent_replies() -> Seeds:
    done = encode((0, 0, ""))

    def reply(*items: tuple[object, ...]) -> bytes:
        return b"".join(encode((1, *item)) for item in items) + done

    def file(content: str) -> bytes:
        return done + reply((content,)) + done

    entry = [stat.S_IFLNK, 5, 0, 7, 1 << 30, 999, stat.S_IFREG | 0o644, "target", ["key", "value"]]
    accounts = file("user:x:1000:1000::/home/user:/bin/sh\n") + file("sudo:x:27:user\n")
    memory = file("MemTotal: 9 kB\nMemAvailable: 5 kB\nCached: 1 kB\n")
    opened = done + reply((stat.S_IFREG, 7, b"user.old\0"))

    def described(name: str, kind: int, size: int = 0, target: str = "") -> tuple[object, ...]:
        return name, target, kind | 0o644, size, 7, 8, 9, 2, *[1 << 30, 999] * 3

    folder = reply(described("", stat.S_IFDIR))
    link, regular = described("/s", stat.S_IFLNK, 1, "a"), described("/a", stat.S_IFREG, 4)
    replies = {
        "reset": reply((1, ["hello"])) + done * 6,
        "prepare": file("127.0.0.1 localhost\n") + done * 30,
        "run": accounts + reply((0, 42), (1, "out"), (2, "err"), (4, 768)),
        "usage": file("cpu  1 2 3 4 5 6 7 8\n") + memory + reply((0xEF53, 9, 5, 4)),
        "stat": reply((entry,)),
        "list": reply(("a", entry), ("gone", None)),
        "read": opened + reply(("content",)) + done,
        "write": encode((0, 2, "")) * 2 + done + opened + done * 5,
        "changes": reply(("/d",), (0x100, "a", entry), (0x400, "", None)),
        "labels": reply((42, "{}"), (43, "")),
        "dial": encode((0, 111, "step")),
        "volume-mount": encode((0, 17, "")) + done,
        "volume-list": done + folder + reply(regular, link),
        "volume-pack": done + folder * 2 + reply(regular, ("text",), link, regular, ("text",)),
        "volume-write": done + encode((0, 2, "")) * 2 + done * 3 + folder + done,
    }
    return _chosen(agent_replies.OPERATIONS, replies)


def _connect() -> Seeds:
    config = {"cmd": "sh", "args": ["\u00e9"], "envs": {"A": "b"}, "cwd": None}
    selector = {"process": {"pid": 42, "tag": "t"}}
    stream = [{"start": selector}, {"data": {"input": {"pty": "-_8"}}}, {}]
    return {
        "start": b"\0" + encode_envelope(_json({"process": config, "pty": {"size": {"cols": 80}}})),
        "input": b"\1" + _json({**selector, "input": {"stdin": "aGk="}}),
        "stream": b"\2" + b"".join(encode_envelope(_json(each)) for each in stream),
        "signal": b"\3" + _json({**selector, "signal": "SIGNAL_SIGKILL"}),
        "list": b"\6" + _json({"path": "/", "depth": 2}),
        "label": b"\x09" + _json({"config": config, "tag": "t"}),
    }


def _file_uploads() -> Seeds:
    def form(boundary: bytes) -> bytes:
        part = b'--%b\r\nContent-Disposition: form-data; name="%b"; filename=%b\r\n\r\ntext\r\n'
        names = (b"file", rb'"a\\b%22"'), (b"other", b"c"), (b"file", b"d")
        parts = b"".join(part % (boundary, *each) for each in names)
        return b"multipart/form-data; boundary=%b\n%b--%b--\r\n" % (boundary, parts, boundary)

    members = gzip.compress(b"one", mtime=0) + gzip.compress(bytes(300_000), mtime=0)
    return {"form": b"\0" + form(b"x"), "browser": b"\1" + form(b"--x"), "gzip": b"\2" + members}


def _layer_index() -> Seeds:
    fields = {"data": [0, 30, 5, 10], "zeros": [50, 900], "frames": [700, 9], "digests": bytes(64)}
    return {"two-frames": msgpack.packb(fields)}


def _records() -> Seeds:
    """The largest record of each kind in the fixture."""
    seeds = {}
    for folder in sorted(FIXTURE_STORE.iterdir()):
        if folder.name not in ("layers", "uploads"):
            content = max((x.read_bytes() for x in folder.rglob("*") if x.is_file()), key=len)
            seeds[folder.name] = f"{folder.name}\n".encode() + msgpack.unpackb(content)[2]
            seeds["whole"] = f"{folder.name}\n".encode() + content
    return seeds


def _peer_messages() -> Seeds:
    (report, age), *_ = Gossip("d").answer("a", {}).news
    news = [(["a", [1 << 40, 5], [1, 2, 3, True], b""], 3), (report, age)]
    failure = rpc.describe_error(SandboxEnded("gone", reason="killed", last_snapshot_id="s"))
    messages = {
        "digest": {"a": [1 << 40, 1], "b": [9, 0], "d": [1, 1]},
        "answer": [news, {"a": [0, 1 << 32], "b": [0, 0]}],
        "news": news,
        "request": ["start", {"count": 2, "settings": {"env": {}}}],
        "reply": [failure, None],
        "greeting": "node01",
        "caller": ["node01", b"certificate"],
    }
    encoded = {name: msgpack.packb(message) for name, message in messages.items()}
    encoded |= {"frames": bytes(range(64)), "protocol": b"call/1"}
    return _chosen(peer_messages.RECEIVERS, encoded)


def _archives() -> Seeds:
    """Tar archives, which serve as layers and for COPY steps alike."""
    folder = _entry("src", type=tarfile.DIRTYPE) + _entry("src/a", b"text", mode=0o4755)
    links = _entry("src/s", type=tarfile.SYMTYPE, linkname="../src")
    links += _entry("src/s/h", type=tarfile.LNKTYPE, linkname="src/a")
    headers = {"mtime": "1.5", "uid": "70000", "path": "src/p", "SCHILY.xattr.trusted.k": "v"}
    sparse = {"GNU.sparse.map": "0,2,900,2", "GNU.sparse.size": "2000"}
    mapped = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0", "GNU.sparse.realsize": "99"}
    special = _entry("src/f", type=tarfile.FIFOTYPE) + _entry("src/c", type=tarfile.CHRTYPE)
    return {
        "links": folder + links,
        "pax": _entry("src/x", b"text", pax_headers=headers) + bytes(1024),
        "long-name": _entry("src/" + "n" * 120, mtime=1 << 40),
        "sparse": _entry("src/x", b"text", pax_headers=sparse),
        "sparse-map": _entry("src/x", b"1\n9\n4\n".ljust(512, b"\0") + b"text", pax_headers=mapped),
        "whiteouts": folder + _entry("src/.wh.a") + _entry("src/.wh..wh..opq") + special,
        "gzip": gzip.compress(folder, mtime=0),
        "zstd": zstandard.compress(folder),
    }


def _ended_archives() -> Seeds:
    """The plain ones, for readers that require the end marker."""
    seeds = {name: x for name, x in _archives().items() if name not in ("gzip", "zstd")}
    seeds["hard-link"] = _entry("src/d", type=tarfile.DIRTYPE) + _entry("src/d/a", b"text")
    seeds["hard-link"] += _entry("src/h", type=tarfile.LNKTYPE, linkname="src/d/a")
    return {name: content + bytes(tarfile.BLOCKSIZE) for name, content in seeds.items()}


def _image_archive() -> Seeds:
    def describe(content: bytes) -> dict[str, object]:
        return {"digest": digest_of(content), "size": len(content)}

    layer, platform = b"layer", {"os": "linux", "architecture": "amd64"}
    defaults = {"Env": ["A=b"], "User": "u", "WorkingDir": "w"}
    config = _json({**platform, "config": defaults, "rootfs": {"diff_ids": [digest_of(layer)]}})
    manifest = _json({"config": describe(config), "layers": [describe(layer)]})
    inner = _json({"manifests": [{**describe(manifest), "platform": platform}]})
    index = _json({"manifests": [{**describe(inner), "mediaType": "image.index.v1+json"}]})
    blobs = b"".join(
        _entry(f"blobs/{digest_of(blob).replace(':', '/')}", blob)
        for blob in (layer, config, manifest, inner)
    )
    saved = _entry("manifest.json", _json([{"Config": "c", "Layers": ["s"], "RepoTags": ["a:b"]}]))
    saved += _entry("c", config) + _entry("./l", layer, pax_headers={"size": "5"})
    saved += _entry("s", type=tarfile.SYMTYPE, linkname="l")
    oci = _entry("index.json", index) + blobs
    return {"oci": oci, "docker": saved, "gzip": gzip.compress(saved, mtime=0)}


def _short_texts() -> Seeds:
    texts = {
        "accounts": b"user:sudo\fuser:x:1000:100::/home/user:/bin/sh\n\fsudo:x:27:a,user\n",
        "image-name": b"docker://[::1]:5000/a/b-c:1.0@sha256:" + b"0" * 64,
        "template-name": b"team/Name:v1.0",
        "range": b"bytes=10-200",
        "metadata": b"x-metadata-key:value\nother:x",
        "authorization": b"Basic dXNlcjo=",
        "page-token": b"MS41IG5hbWU=",
        "store-url": b"s3://bucket/a/b?region=r&endpoint=http://store.invalid",
        "network": b'{"allowOut": ["*.A.test.", "10.0.0.0/8", "::1"], "denyOut": ["0.0.0.0/0"], '
        b'"dnsServers": ["192.0.2.1"], "egressProxy": {"address": "a.test:1", "username": "a"}, '
        b'"rules": {"a.test": [{"transform": {"headers": {"A": "b ${e2b.secrets.c}"}}}]}}',
        "volume-path": b"a/./b//../c/",
        "mount": b"data@v1:private",
        "masked-output": b"it's secret\nsecond line\fit's secret, and a second line",
        "request-head": b"POST /proxy/a%20b?c HTTP/1.1\r\nHost: 80-a.test\r\n"
        b"E2b-Sandbox-Id: a\r\nIdempotency-Key: k\r\n\r\n",
    }
    return _chosen(short_texts.PARSERS, texts)


def _egress_opening() -> Seeds:
    sent = ssl.MemoryBIO()
    client = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), sent, server_hostname="a.test")
    with suppress(ssl.SSLWantReadError):
        client.do_handshake()
    return {"tls": sent.read(), "http": b"GET / HTTP/1.1\r\nHost: a.test:80\r\n\r\n"}


def _egress_dns() -> Seeds:
    reply = dns.message.make_response(egress_dns.QUERY)
    reply.answer.append(dns.rrset.from_text("a.test.", 9, "IN", "CNAME", "b.test."))
    reply.answer.append(dns.rrset.from_text("b.test.", 9, "IN", "A", "192.0.2.1"))
    return {"query": egress_dns.QUERY.to_wire(), "reply": reply.to_wire()}


def _egress_peers() -> Seeds:
    chunked = b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n"
    upgrade = b"Connection: upgrade\r\nUpgrade: websocket\r\n\r\nframes"
    post, get = (x + b" / HTTP/1.1\r\nHost: a.test\r\nKey: a\r\n" for x in (b"POST", b"GET"))
    texts = {
        "http": b"%b\f%b"
        % (
            post + chunked + get + upgrade,
            b"\f".join(
                [
                    b"HTTP/1.1 100 \r\n\r\nHTTP/1.1 200 \r\n" + chunked,
                    b"HTTP/1.1 101 \r\n" + upgrade,
                ]
            ),
        ),
        "socks": b"\5\2\1\0\5\0\0\3\1a\0\0",
    }
    return _chosen(egress_peers.CONVERSATIONS, texts)


def _ext4_diff() -> Seeds:
    """For each kind of block, a write that leaves the disk readable."""
    disk, used = ext4_diff.original()

    def write(near: bytes, distance: int, value: int) -> bytes:
        block, offset = divmod(disk.index(near) + distance, BLOCK_SIZE)
        return ext4_diff.WRITE.pack(used.index(block), offset, value)

    return {
        "content": write(b"1\n2\n3\n", 0, ord("0")),
        "name": write(b"device", 0, ord("D")),
        "inode": write(b"folder" + bytes(54), 0, ord("F")),
        "attribute": write(b"large", 0, ord("L")),
        "extent": write(struct.pack("<HHH", 0xF30A, 6, 340), 2, 5),
        "hash-seed": write(b"\x53\xef", 0xEC - 0x38, 0),
    }


def main() -> None:
    corpus = {
        "agent_replies": _agent_replies(),
        "agent_requests": _agent_requests(),
        "build_archive": _archives(),
        "connect": _connect(),
        "dockerfile": {"everything": DOCKERFILE, "utf-16": "FROM a\r\n".encode("utf-16")},
        "egress_dns": _egress_dns(),
        "egress_opening": _egress_opening(),
        "egress_peers": _egress_peers(),
        "ext4_diff": _ext4_diff(),
        "file_uploads": _file_uploads(),
        "guest_archive": _ended_archives(),
        "image_archive": _image_archive(),
        "image_layer": _archives(),
        "layer_index": _layer_index(),
        "peer_messages": _peer_messages(),
        "records": _records(),
        "short_texts": _short_texts(),
        "volume_archive": _ended_archives(),
    }
    for target, seeds in corpus.items():
        (CORPUS / target).mkdir(parents=True, exist_ok=True)
        for name, content in seeds.items():
            (CORPUS / target / f"seed-{name}").write_bytes(content)


if __name__ == "__main__":
    main()
