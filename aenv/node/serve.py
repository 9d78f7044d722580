"""Runs a node, from its start to SIGTERM."""

import gc
import logging
import signal
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TYPE_CHECKING

import trio

from aenv import home, logs
from aenv.api import server, tls
from aenv.api.credentials import Credentials
from aenv.api.public_address import client_variables_writer, public_domain
from aenv.cluster.membership import Membership
from aenv.cluster.recovery import commit_outbox
from aenv.config import Address, Config
from aenv.errors import AenvError, Unavailable
from aenv.ids import WHOLE_NODE, Shard
from aenv.node.components import NodeParts, remove_other_indexes
from aenv.node.single_process import SingleProcess
from aenv.node.workers.main_process import MainProcess
from aenv.node.workers.supervisor import Sockets
from aenv.p2p.gossip.protocol import Gossip
from aenv.p2p.mesh import Mesh
from aenv.sandbox.host import open_host
from aenv.sandbox.shutdown import Shutdown
from aenv.storage.encryption import Encryption
from aenv.storage.outbox import Outbox
from aenv.storage.stores.base import Store
from aenv.storage.stores.conditional_writes import wait_for_store
from aenv.storage.stores.locations import open_store
from aenv.tasks import first_error, race
from aenv.vm.isolation.child_processes import enter_private_mounts

if TYPE_CHECKING:
    from aenv.p2p.transport.endpoint import Transport

log = logging.getLogger(__name__)


def run_node(config: Config) -> None:
    logs.configure(config.log_format, config.log_level)
    enter_private_mounts()
    gc.freeze()  # A full collection holds up the loop, and need not look at the modules.
    gc.enable()  # `aenv serve` turns it off for the imports.
    with home.lock(config.home) as node_id:
        trio.run(_run, config, node_id)


async def _run(config: Config, node_id: str) -> None:
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals, first_error():

        async def next_signal() -> int | None:
            return await anext(signals)

        # Listen first: a port in use should be reported at once, and early clients can wait.
        listeners = await server.listen(config.listen)
        bound = Address(*listeners[0].socket.getsockname()[:2])
        store = open_store(config.store_location)
        outbox = Outbox(config.home / "outbox")

        async def prepare_store() -> None:
            await wait_for_store(store)
            await commit_outbox(outbox, store, node_id)

        if await race(prepare_store, next_signal):
            return
        domain = public_domain(config, bound)
        tls_context = await tls.server_context(config, store, domain)
        write_client_variables = client_variables_writer(config, bound)
        credentials = await Credentials.load(store, on_new_key=write_client_variables)
        write_client_variables(credentials.api_key)
        await _prepare_encryption(config, store)
        workers = config.worker_count
        remove_other_indexes(config, node_id, workers)
        sockets = Sockets.create(workers) if workers > 1 else None
        shard = Shard(-1, workers) if sockets else WHOLE_NODE

        async with (
            open_host(config, shard=shard, blocks_listener=sockets and sockets.blocks) as host,
            _open_transport(config) as transport,
            trio.open_nursery() as nursery,
        ):
            contact = transport.contact.replace(**host.blocks.contact_fields) if transport else None
            members = Membership(store, node_id, contact, gossip := Gossip(node_id))
            mesh = Mesh(transport, members, gossip) if transport else None
            parts = NodeParts(
                config, domain, listeners, tls_context, store, credentials, host, members, mesh
            )
            node = (
                MainProcess(parts, sockets, nursery) if sockets else SingleProcess(parts, nursery)
            )
            services, manager = node.services, node.services.manager
            await node.start()

            async def become_ready() -> None:
                # First, since it may need room for a machine.
                await services.booter.ensure_base(await members.find_outdated_nodes())
                await node.serve_clients()
                log.info(
                    "node %s is ready on %s; `aenv env` prints how to reach it", node_id, bound
                )
                await trio.sleep_forever()

            async def stop() -> list[str]:
                shutdown, manager.admission.is_stopping = Shutdown(manager, outbox), True
                log.info("stopping: pausing %d sandboxes", manager.admission.holding)
                lost = await node.stop(shutdown, next_signal)
                # Peers would report what is in the outbox as lost as soon as they saw a release.
                members.releases_lease = not (shutdown.in_outbox or shutdown.others_use_outbox)
                return lost

            try:
                await race(become_ready, next_signal, node.raise_on_failure)
            except AenvError:
                if lost := await stop():  # Peers may have placed sandboxes here already.
                    log.error("these could not be saved, and are lost: %s", " ".join(lost))
                raise
            lost = await stop()
            nursery.cancel_scope.cancel()
    if lost:
        raise Unavailable(
            f"these sandboxes and snapshots could not be saved, and are lost: {' '.join(lost)}"
        )


async def _prepare_encryption(config: Config, store: Store) -> None:
    """A node without the key still serves all that needs no secret."""
    try:
        await Encryption(config, store).prepare()
    except AenvError as error:
        log.error("this node cannot use secrets: %s", error)


def _open_transport(config: Config) -> AbstractAsyncContextManager["Transport | None"]:
    if config.cluster is None:
        return nullcontext()
    from aenv.p2p.transport.endpoint import open_transport  # A lone node never loads iroh.

    return open_transport(config.cluster)
