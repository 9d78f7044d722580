"""Groups the frames of a working set into requests to the store."""

from aenv.config import KIB, MIB
from aenv.storage.layers.format import Frame

# A span is one request for a working set. A reader of one of its frames waits for all of it.
MAX_SPAN_SIZE, MAX_SPAN_FRAMES = 2 * MIB, 64
MAX_GAP = 64 * KIB  # Bytes that nobody wants, and that cost less than another request.


def spans(frames: list[Frame]) -> list[list[Frame]]:
    """Group neighbouring frames, in the order in which the first of each group is wanted."""
    ranks = {frame: rank for rank, frame in enumerate(frames)}
    groups: list[list[Frame]] = []
    for frame in sorted(ranks):
        if groups and _continues(groups[-1], frame):
            groups[-1].append(frame)
        else:
            groups.append([frame])
    return sorted(groups, key=lambda span: min(map(ranks.__getitem__, span)))


def _continues(span: list[Frame], frame: Frame) -> bool:
    first, last = span[0], span[-1]
    return (
        frame.layer_id == first.layer_id
        and frame.offset - last.offset - last.length <= MAX_GAP
        and frame.offset + frame.length - first.offset <= MAX_SPAN_SIZE
        and len(span) < MAX_SPAN_FRAMES
    )
