"""Takes a node's directory store away for a while."""

from contextlib import contextmanager
from pathlib import Path


@contextmanager
def no_store(node):
    aside = node.store.with_name("aside")
    node.store.rename(aside)
    try:
        yield
    finally:
        aside.rename(node.store)


def cache_ram(node, sandbox):
    """Even an idle guest may touch a page that only the store has, and then cannot be captured."""
    with Path(f"/proc/{node.vmm_of(sandbox)}/cwd/ram").open("rb") as ram:
        while ram.read(1 << 20):
            pass
