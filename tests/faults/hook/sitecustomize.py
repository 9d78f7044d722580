"""Installs the interceptors as Python starts, in a node that has this folder on PYTHONPATH."""

import sys

is_node = "serve" in sys.orig_argv or "aenv.node.workers.worker" in sys.orig_argv
if is_node or sys.orig_argv[-1].endswith("blocks.server"):
    from tests.faults import interceptors

    interceptors.install(is_node=is_node)
