"""Finds the sandbox of a signed URL that names none, as the SDKs make under `E2B_SANDBOX_URL`.

The signature is a hash, so the only way is to try tokens, before the caller has proved anything.
The sandboxes in recent use are tried at once. All other searches share one fixed rate.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import trio

from aenv.api.auth import FileSignature
from aenv.api.credentials import Credentials
from aenv.cluster.peers import ANSWER_TIMEOUT, MAX_CONCURRENT_ASKS, Peers
from aenv.errors import AenvError, Busy, Unauthenticated, Unavailable
from aenv.sandbox.parked import ParkedSandboxes
from aenv.sandbox.registry import SandboxRegistry
from aenv.tasks import gather

MAX_RECENT = 256
BATCH_SIZE, BATCH_INTERVAL = 256, 0.005
MAX_SEARCHES = 256


class SignerSearch:
    def __init__(
        self,
        credentials: Credentials,
        registry: SandboxRegistry,
        parked: ParkedSandboxes,
        peers: Peers,
    ) -> None:
        self._credentials = credentials
        self._registry = registry
        self._parked = parked
        self._peers = peers
        self._recent_tokens: dict[str, str] = {}  # By sandbox, the latest last.
        self._searches = 0
        self._batch_lock = trio.Lock()
        self._next_batch_at = 0.0
        peers.provide("signer", self._search_for_peer)

    def remember(self, sandbox_id: str) -> None:
        """Note a sandbox whose token was just used. It may be on any node."""
        recent = self._recent_tokens
        token = recent.pop(sandbox_id, None) or self._credentials.access_token(sandbox_id)
        recent[sandbox_id] = token
        if len(recent) > MAX_RECENT:
            del recent[next(iter(recent))]

    async def find(self, signature: FileSignature, *, ask_peers: bool) -> str:
        """Return the id of the sandbox whose token made the signature."""
        if sandbox_id := self._among_recent(signature):
            return sandbox_id
        if self._peers.has_workers:
            arguments = {"method": signature.method, "query_string": signature.query_string}
            sandbox_id = await self._peers.call(self._peers.node_id, "signer", **arguments)
        else:
            sandbox_id = await self._among_own(signature)
        if sandbox_id is None and ask_peers and self._peers.mesh:
            with self._counted():
                sandbox_id = await self._among_peers(signature)
        if sandbox_id is None:
            raise Unauthenticated("invalid signature")
        return str(sandbox_id)

    def _among_recent(self, signature: FileSignature) -> str | None:
        recent = reversed(self._recent_tokens.items())
        return next((name for name, token in recent if signature.is_made_with(token)), None)

    async def _among_own(self, signature: FileSignature) -> str | None:
        """Try this node's sandboxes, the running ones first. Searches take turns by the batch."""
        with self._counted():
            await self._wait_for_turn()
            loaded = [*self._registry.admitted, *self._registry.sandboxes]
            if found := await self._among(loaded, signature):
                return found
            await self._parked.wait_until_complete()
            before = None
            while page := await self._parked.index.positions(before, BATCH_SIZE):
                await self._wait_for_turn()
                if found := await self._among([name for _, name in page], signature):
                    return found
                before = page[-1]
            # One may have left the index meanwhile.
            return await self._among(list(self._registry.sandboxes.keys() - loaded), signature)

    async def _among(self, names: list[str], signature: FileSignature) -> str | None:
        for start in range(0, len(names), BATCH_SIZE):
            if start:
                await self._wait_for_turn()
            for name in names[start : start + BATCH_SIZE]:
                if signature.is_made_with(self._credentials.access_token(name)):
                    self.remember(name)
                    return name
        return None

    async def _among_peers(self, signature: FileSignature) -> str | None:
        """Ask each node that is heard from, and take the first id."""
        arguments = {"method": signature.method, "query_string": signature.query_string}
        heard = {peer.node_id for peer in self._peers.heard()}
        silent, found = heard | self._peers.in_store, list[str]()

        async def ask(node_id: str) -> None:
            with suppress(AenvError):
                if sandbox_id := await self._peers.call(node_id, "signer", **arguments):
                    found.append(sandbox_id)
                    asking.cancel()
                silent.remove(node_id)

        with trio.move_on_after(ANSWER_TIMEOUT) as asking:
            await gather((partial(ask, each) for each in sorted(heard)), limit=MAX_CONCURRENT_ASKS)
        if silent and not found:
            raise Unavailable(f"node {min(silent)}, which may have the URL's sandbox, is away")
        return found[0] if found else None

    async def _search_for_peer(self, method: str | None, query_string: bytes) -> str | None:
        with suppress(Unauthenticated):
            signature = FileSignature(method, query_string)
            return self._among_recent(signature) or await self._among_own(signature)
        return None

    async def _wait_for_turn(self) -> None:
        async with self._batch_lock:
            await trio.sleep_until(self._next_batch_at)
            self._next_batch_at = trio.current_time() + BATCH_INTERVAL

    @contextmanager
    def _counted(self) -> Iterator[None]:
        if self._searches >= MAX_SEARCHES:
            raise Busy(f"the node already looks for the sandboxes of {MAX_SEARCHES} signed URLs")
        self._searches += 1
        try:
            yield
        finally:
            self._searches -= 1
