import errno

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aenv.errors import GuestDiskFull, GuestError, InvalidRequest, TooLarge
from aenv.vm.guest.entries import parse_entry
from aenv.vm.guest.usage import Usage, parse_usage
from aenv.vm.guest.wire import MAX_FRAME_SIZE, Decoder, Status, encode, fields


def framed(body: bytes) -> bytes:
    return len(body).to_bytes(4) + body


def decode(data: bytes) -> object:
    decoder = Decoder()
    decoder.feed(data)
    return decoder.next_frame()


def test_text_travels_as_the_bytes_it_stands_for() -> None:
    assert msgpack.unpackb(encode(("open", ["é\udcff"], 7))[4:]) == [b"open", [b"\xc3\xa9\xff"], 7]


def test_what_cannot_be_sent() -> None:
    for text in ("a\0b", "\ud800"):
        with pytest.raises(InvalidRequest):
            encode(("open", text))
    with pytest.raises(TooLarge):
        encode(("write", bytes(MAX_FRAME_SIZE)))


def test_frames_may_arrive_a_byte_at_a_time() -> None:
    decoder, frames = Decoder(), []
    for byte in encode((1, b"data", [2])) + encode((0, errno.ENOENT, "chdir")):
        decoder.feed(bytes([byte]))
        if (frame := decoder.next_frame()) is not None:
            frames.append(frame)
    assert frames == [[b"data", [2]], Status(errno.ENOENT, "chdir")]


@pytest.mark.parametrize(
    "data",
    [
        (MAX_FRAME_SIZE + 1).to_bytes(4),
        framed(b""),
        framed(b"\xc1"),
        framed(b"\x91\x01trailing"),
        framed(b"\x91" * 5000),
        framed(b"\xdd\xff\xff\xff\xff"),
        framed(msgpack.packb([1, [[]] * 1000])),
        framed(msgpack.packb([1, {1: 2}])),
        encode((2, 0, "")),
        encode((0, -1, "")),
        encode((0, 0)),
    ],
    ids=lambda data: data[:12].hex(),
)
def test_malformed_frames(data: bytes) -> None:
    with pytest.raises(GuestError):
        decode(data)


@given(st.binary(max_size=40), st.sampled_from([b"", b"\x92\x01", b"\x93\x00"]))
def test_no_frame_raises_anything_but_a_guest_error(noise: bytes, start: bytes) -> None:
    try:
        frame = decode(framed(start + noise))
    except GuestError:
        return
    assert isinstance(frame, list | Status)


def test_fields_are_checked() -> None:
    assert fields([1, b"", None], int, bytes, object) == [1, b"", None]
    for item in (None, [], [1, 2], [True], [b"1"]):
        with pytest.raises(GuestError):
            fields(item, int)


def test_a_status_names_its_cause() -> None:
    Status(0).check("fine")
    with pytest.raises(GuestDiskFull, match="/a: no space left on device"):
        Status(errno.ENOSPC).check("/a")


def test_entries() -> None:
    entry = parse_entry([0o100644, 5, 1, 2, -1, 5, 0o100644, b"", [b"a", b"1", b"big", None]])
    assert (entry.modified_ns, entry.xattrs) == (-999_999_995, {"a": "1"})
    for mode, xattrs in ((-1, []), (0, [b"odd"]), (0, [1, b""])):
        with pytest.raises(GuestError):
            parse_entry([mode, 0, 0, 0, 0, 0, 0, b"", xattrs])


def test_usage() -> None:
    stat = b"cpu  1 2 3 40 50 6 7 80 0 0\ncpu0 1"
    meminfo = b"MemTotal: 10 kB\nMemAvailable:  7 kB\nSwapCached: 9 kB\nCached:   2 kB\n"
    assert parse_usage(stat, meminfo, [0, 100, 60, 55]) == Usage(
        19, 189, 10240, 3072, 2048, 100, 40
    )
    for broken in ((b"cpu x", meminfo), (stat, b"")):
        with pytest.raises(GuestError):
            parse_usage(*broken, [0, 0, 0, 0])
