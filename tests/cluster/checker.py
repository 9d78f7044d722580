"""The promises that a simulated cluster must keep, and what it has told its clients so far."""

from collections import Counter
from dataclasses import dataclass

import trio

from aenv.storage.layers.format import layer_key
from aenv.storage.node_state import node_state_name
from aenv.storage.records import NodeState


@dataclass
class History:
    """What clients know of one sandbox."""

    work: int  # The furthest that its guest has got.
    saved_work: int | None = None  # As of the last pause that was acknowledged.
    saved_layers: tuple[str, ...] = ()
    may_be_killed: bool = False
    is_killed: bool = False


class Checker:
    """Collects broken promises in a list, since a node would catch and log an exception."""

    def __init__(self, store):
        self.faults = []
        self.seen = Counter()
        self.machines = set()
        self.histories = {}
        self.templates = {}  # The layers of each that was acknowledged, and not deleted.
        self._store = store

    def require(self, condition, fault):
        if not condition:
            self.faults.append(f"at {trio.current_time():.1f} s: {fault}")

    def record_run(self, machine):
        """A guest starts, or goes on after a capture."""
        name = machine.sandbox_id
        history = self.histories.setdefault(name, History(machine.work))
        rivals = [each for each in self._live() if each.sandbox_id == name and each is not machine]
        self.require(all(each.is_still for each in rivals), f"{name} has two owners")
        self.require(machine.work == history.work, f"{name} went back in time")
        self.require(not history.is_killed, f"{name} runs after its kill")
        history.work = machine.work = machine.work + 1
        self.machines.add(machine)

    def check_layers(self):
        needs = dict(self.templates)
        for name, history in self.histories.items():
            if not history.may_be_killed:
                needs[name] = history.saved_layers
        for machine in self._live():
            node = machine.node
            # What runs on a node that was given up for dead is lost already.
            holder = node_state_name(node.id, node.members.incarnation)
            if (uploaded := machine.origin.uploaded) is not None and not uploaded.is_set():
                continue  # Nobody knows of it yet, and its layers may never be uploaded.
            if f"{NodeState.folder}/{holder}" in self._store.objects:
                needs[f"the VM of {machine.sandbox_id}"] = stored_layers(machine.disk)
        for name, layers in needs.items():
            is_whole = all(layer_key(each) in self._store.objects for each in layers)
            self.require(is_whole, f"a layer of {name} was deleted")

    def _live(self):
        return (each for each in self.machines if not each.node.is_dead)


def stored_layers(stack):
    return tuple(layer.id for layer in stack.layers if layer.is_stored)
