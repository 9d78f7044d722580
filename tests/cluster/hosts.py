"""Three real nodes, each in a network namespace of its own, on a bridge with MinIO."""

import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from aenv.vm import linux
from tests.support.harness import Node, eventually, run
from tests.support.minio import Minio

BRIDGE = "cluster0"
OUTSIDE = "10.99.0.254"  # The tests' own address on the bridge, and MinIO's.
CAPACITY = 3
FRAMES_PORT = 7001


def concurrently(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


class Host(Node):
    """A node in its own network namespace, with a route to the bridge and no other."""

    def __init__(self, folder, number, minio):
        self.address, self.link = f"10.99.0.{number}", f"host{number}"
        super().__init__(
            folder / self.link,
            listen=f"{self.address}:8000",
            cluster=f"{self.address}:7000",
            frames_port=FRAMES_PORT,
            store=minio.url(),
            max_sandboxes=CAPACITY,
            pool_size=1,  # Three nodes would spend more time on filling pools than on the tests.
            room_timeout="0s",
            secrets_key_file=str(folder / "secrets.key"),
        )
        self._store_port = minio.port
        with linux.inside("net"):
            self._network = linux.open_namespace("net")
        inside = f"/proc/{os.getpid()}/fd/{self._network}"
        ip(f"link add {self.link} master {BRIDGE} up type veth peer name eth0 netns {inside}")
        with linux.inside("net", self._network):
            ip(f"address add {self.address}/24 dev eth0")
            ip("link set eth0 up")
            ip("link set lo up")

    @property
    def id(self):
        return (self.home / "node-id").read_text().strip()

    @property
    def is_up(self):
        return self.process is not None and self.process.poll() is None

    def start(self):
        with linux.inside("net", self._network):
            return super().start()

    def remove(self):
        if self.is_up:
            self.stop(signal.SIGKILL)
        ip(f"link delete {self.link}")
        os.close(self._network)

    def cut_off(self, *, peers=False, store=False):
        """Cut it off from its peers, the store or both. Clients still reach it."""
        frames = [f"tcp {end} {FRAMES_PORT} drop" for end in ("sport", "dport")]
        received = ["meta l4proto udp drop", *frames] * peers
        sent = received + [f"tcp dport {self._store_port} drop"] * store
        rules = ["add table inet cut", "delete table inet cut", "add table inet cut"]
        for hook, drops in ("postrouting", sent), ("prerouting", received):
            rules.append(f"add chain inet cut {hook} {{ type filter hook {hook} priority 0; }}")
            rules += [f"add rule inet cut {hook} {drop}" for drop in drops]
        with linux.inside("net", self._network):
            subprocess.run(["nft", "--file", "-"], input="\n".join(rules), text=True, check=True)

    def heal(self):
        self.cut_off()

    def populate(self, count=1, **options):
        """Start sandboxes here. An idle node keeps a create, and any node keeps a fork."""
        first = self.create(**options)
        sandboxes = [first, *(first.fork(count=count - 1, timeout=3600) if count > 1 else ())]
        assert {self.info(each)["nodeID"] for each in sandboxes} == {self.id}
        return sandboxes

    def request(self, sandbox, verb):
        """Send a lifecycle request, and return the reply even if it is an error."""
        path = f"/sandboxes/{sandbox.sandbox_id}"
        if verb == "kill":
            return self.api.delete(path)
        return self.api.post(f"{path}/{verb}", json={"timeout": 3600} if verb == "connect" else {})

    def cached_frames(self):
        return set((self.home / "cache").glob("*/*"))


class Cluster:
    def __init__(self, folder):
        ip(f"link add {BRIDGE} address 02:00:00:00:00:01 up type bridge")
        ip(f"address add {OUTSIDE}/24 dev {BRIDGE}")
        self.minio = Minio(folder / "minio", OUTSIDE)
        self.nodes = [Host(folder, number, self.minio) for number in (1, 2, 3)]

    def start(self, lone_node):
        """Start the nodes as if the first had made `base`, which is copied from `lone_node`."""
        self.minio.start().copy_in(lone_node.home.with_name("pristine"))
        cache = self.nodes[0].home / "cache"
        shutil.copytree(lone_node.home / "cache", cache, copy_function=os.link)
        self.reset()

    def reset(self):
        """Undo whatever a test has done, and kill its sandboxes."""
        if self.minio.process.poll() is not None:
            self.minio.start()
        concurrently(*(node.heal if node.is_up else node.start for node in self.nodes))
        eventually(self._is_whole, "the nodes to hear each other")
        first = self.nodes[0]
        for node in self.nodes:
            first.api.delete(f"/nodes/{node.id}/drain").raise_for_status()
        for sandbox_id in first.sandbox_ids():
            first.api.delete(f"/sandboxes/{sandbox_id}")
        eventually(lambda: not self.vmms(), "all VMMs to end")

    def remove(self):
        for node in self.nodes:
            node.remove()
        if self.minio.process is not None:
            self.minio.stop()
        ip(f"link delete {BRIDGE}")

    def vmms(self):
        return {pid for node in self.nodes if node.is_up for pid in node.vmms()}

    def owners(self, sandboxes):
        return [self.nodes[0].info(each)["nodeID"] for each in sandboxes]

    def checkpoint_caches(self):
        """Return a function that deletes from all caches what has come into them since now."""
        before = [node.cached_frames() for node in self.nodes]

        def forget():
            for node, old in zip(self.nodes, before, strict=True):
                for path in node.cached_frames() - old:
                    path.unlink()

        return forget

    def _is_whole(self):
        ids = {node.id for node in self.nodes}
        views = concurrently(*(partial(node.api.get, "/nodes") for node in self.nodes))
        return all(ids <= {each["nodeID"] for each in view.json()} for view in views)


def mark(sandbox):
    """Give it a process, and bytes in its RAM and on its disk, that no other sandbox has."""
    sandbox.commands.run("exec sleep 1d", background=True, timeout=0).disconnect()
    run(sandbox, "for file in /dev/shm/mark mark; do head -c 1M /dev/urandom > $file; done; sync")
    return marks(sandbox)


def marks(sandbox):
    from_disk = "dd if=mark iflag=direct bs=1M status=none"
    process = "pgrep -x sleep"
    return run(
        sandbox, f"set -o pipefail; {from_disk} | md5sum && md5sum /dev/shm/mark && {process}"
    )
