"""A node's reports on the other nodes, and the exchange that spreads them. No I/O and no clock.

    caller                      callee
    digest              ->
                        <-      its news for that digest, and a digest of what it lags in
    news for that       ->

Only its own node writes a report, and raises its beat every round. Time is a count of rounds, and
only the age of a report crosses the wire.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

from pydantic import Field

from aenv.p2p.gossip.bloom_filter import FILTER_SIZE, MAX_LAYERS, make_filter, may_hold
from aenv.p2p.wire import Codec, Count, NodeId

PROTOCOL = "gossip/1"
MAX_NODES = 4096
MAX_MESSAGE_SIZE = MAX_NODES * (FILTER_SIZE + 256)
# A silent node stays in digests until all have stopped reporting it, or they would revive it.
FORGET_AFTER = 60
# Skipping past a higher beat would soon overflow the wire's `Count`, and silence the node for good.
MAX_BEAT_TO_PASS = 1 << 61


class Load(NamedTuple):
    running: Count
    capacity: Count
    cpus: Count
    accepting: bool


class Advert(NamedTuple):
    load: Load
    layers: Sequence[str]  # The most useful first, since a filter takes only so many.


class Stamp(NamedTuple):
    beat: Count
    filter_checksum: Count


class Peer(NamedTuple):
    """A node's report on itself."""

    node_id: NodeId
    stamp: Stamp
    load: Load
    # Left empty on the wire if the receiver has it already.
    layer_filter: Annotated[bytes, Field(max_length=FILTER_SIZE)]

    def holds(self, layer_id: str) -> bool:
        """Whether the node has the layer. False positives are possible."""
        return may_hold(self.layer_filter, layer_id)


Digest = Annotated[dict[NodeId, Stamp], Field(max_length=MAX_NODES)]
News = Annotated[list[tuple[Peer, Count]], Field(max_length=MAX_NODES)]  # With ages.


class Answer(NamedTuple):
    news: News
    wanted: Digest


DIGEST, ANSWER, NEWS = Codec[Digest](Digest), Codec[Answer](Answer), Codec[News](News)

_UNKNOWN = Stamp(0, 1 << 32)  # Before any beat, and the checksum of no filter.


class Gossip:
    def __init__(self, node_id: str) -> None:
        self.node_id = node_id
        self._round = 0
        self._reports: dict[str, Peer] = {}
        self._made_in: dict[str, int] = {}  # The round, by our count, that each report is from.
        self._layers: Sequence[str] = ()
        self._report(1, Load(0, 0, 0, accepting=False), make_filter(()))

    def advertise(self, advert: Advert) -> None:
        own = self._reports[self.node_id]
        layers = tuple(advert.layers[:MAX_LAYERS])
        layer_filter = own.layer_filter if layers == self._layers else make_filter(layers)
        self._layers = layers
        self._report(own.stamp.beat + 1, advert.load, layer_filter)

    def next_round(self) -> None:
        self._round += 1
        own = self._reports[self.node_id]
        self._report(own.stamp.beat + 1, own.load, own.layer_filter)
        oldest = self._round - FORGET_AFTER
        for node_id in [each for each, made_in in self._made_in.items() if made_in < oldest]:
            del self._reports[node_id], self._made_in[node_id]

    def is_heard(self, node_id: str) -> bool:
        return self.report_of(node_id) is not None

    def heard(self) -> dict[str, Peer]:
        """Return the other nodes' recent reports."""
        oldest = self._oldest_recent_round()
        return {
            node_id: self._reports[node_id]
            for node_id, made_in in self._made_in.items()
            if made_in >= oldest and node_id != self.node_id
        }

    def report_of(self, node_id: str) -> Peer | None:
        """Return a node's report, if it is recent."""
        report = self._reports.get(node_id)
        return report if report and self._made_in[node_id] >= self._oldest_recent_round() else None

    def digest(self) -> Digest:
        return {node_id: report.stamp for node_id, report in self._reports.items()}

    def answer(self, caller: str, theirs: Digest) -> Answer:
        self._skip_previous_beats(theirs)
        wanted = {}
        for node_id, stamp in theirs.items():
            report = self._reports.get(node_id)
            if (ours := report.stamp if report else _UNKNOWN).beat < stamp.beat:
                wanted[node_id] = ours
        news = self._news(self._reports, theirs)
        # Ask for the caller's report even if we know a higher beat, which it is about to pass.
        if caller in self._reports:
            wanted[caller] = self._reports[caller].stamp
        return Answer(news, wanted)

    def conclude(self, answer: Answer) -> News:
        self._skip_previous_beats(answer.wanted)
        self.learn(answer.news)
        known = (node_id for node_id in answer.wanted if node_id in self._reports)
        return self._news(known, answer.wanted)

    def learn(self, news: News) -> None:
        for report, age in news:
            node_id, stamp = report.node_id, report.stamp
            known = self._reports.get(node_id)
            if known and known.stamp.beat >= stamp.beat:
                continue
            if node_id == self.node_id:
                self._beat_past(stamp.beat)
                continue
            if len(report.layer_filter) != FILTER_SIZE:
                if not known or known.stamp.filter_checksum != stamp.filter_checksum:
                    continue
                report = Peer(node_id, stamp, report.load, known.layer_filter)
            if known or len(self._reports) < MAX_NODES:
                self._reports[node_id] = report
                self._made_in[node_id] = self._round - age

    def _news(self, node_ids: Iterable[str], theirs: Digest) -> News:
        news, oldest = [], self._oldest_recent_round()
        for node_id in node_ids:
            report, stamp = self._reports[node_id], theirs.get(node_id, _UNKNOWN)
            if report.stamp.beat <= stamp.beat:
                continue
            made_in = self._made_in[node_id]
            # An old report goes only to those who know its node, and above all to that node: after
            # a restart, it has to learn which beat to pass.
            if made_in < oldest and stamp == _UNKNOWN:
                continue
            if report.stamp.filter_checksum == stamp.filter_checksum:
                report = Peer(node_id, report.stamp, report.load, b"")
            news.append((report, self._round - made_in))
        return news

    def _skip_previous_beats(self, theirs: Digest) -> None:
        """Move our beat past one that a peer remembers from before our restart."""
        own, stamp = self._reports[self.node_id].stamp, theirs.get(self.node_id, _UNKNOWN)
        if stamp.beat >= own.beat and stamp != own:
            self._beat_past(stamp.beat)

    def _beat_past(self, beat: int) -> None:
        own = self._reports[self.node_id]
        if beat <= MAX_BEAT_TO_PASS:
            self._report(beat + 1, own.load, own.layer_filter)

    def _report(self, beat: int, load: Load, layer_filter: bytes) -> None:
        stamp = Stamp(beat, zlib.crc32(layer_filter))
        self._reports[self.node_id] = Peer(self.node_id, stamp, load, layer_filter)
        self._made_in[self.node_id] = self._round

    def _oldest_recent_round(self) -> int:
        """The cutoff for reports. News spreads slowly: 8 rounds ago at 3 nodes, 20 at 1,000."""
        return self._round - 5 - math.ceil(1.5 * math.log2(len(self._reports)))
