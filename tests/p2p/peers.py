"""Meshes on real iroh endpoints, in the test's own process."""

import os
from contextlib import asynccontextmanager
from dataclasses import dataclass

import trio

from aenv.cluster.membership import Membership
from aenv.config import Address
from aenv.p2p.gossip.protocol import Gossip
from aenv.p2p.mesh import Advert, Load, Mesh
from aenv.p2p.transport.endpoint import Transport, open_transport
from aenv.storage.records import Lease
from aenv.storage.table import Table
from aenv.tasks import first_error

ANY_PORT = Address("127.0.0.1", 0)
IDLE = Load(running=0, capacity=10, cpus=2, accepting=True)


@dataclass
class Member:
    transport: Transport
    advert: Advert
    mesh: Mesh = None

    async def describe(self):
        return self.advert


async def write_lease(store, node_id, contact, released=False):
    lease = Lease(node_id=node_id, incarnation="1", beat=0, contact=contact, released=released)
    await Table(store, Lease).put(node_id, lease)


def block_settings(node_id, address=ANY_PORT, *, fetches):
    return {"node_id": node_id, "address": address, "key": os.urandom(32), "fetches": fetches}


async def echo(stream, node_id):
    async for chunk in stream:
        await stream.send_all(chunk)


@asynccontextmanager
async def member(store, node_id, *, address=ANY_PORT, layers=(), leased=True):
    async with open_transport(address) as transport:
        if leased:
            await write_lease(store, node_id, transport.contact)
        node = Member(transport, Advert(IDLE, layers))
        node.mesh = Mesh(transport, Membership(store, node_id, transport.contact), Gossip(node_id))
        node.mesh.serve("echo", echo)
        with first_error():
            async with trio.open_nursery() as nursery:
                await nursery.start(node.mesh.run, node.describe)
                yield node
                nursery.cancel_scope.cancel()


async def echoes(mesh, node_id):
    async with await mesh.open(node_id, "echo") as stream:
        await stream.send_all(b"hello")
        return await stream.receive_some() == b"hello"
