"""Python runs this at its start, in a node that has this folder on its path and in its children."""

import sys

if "serve" in sys.orig_argv or sys.orig_argv[-1].endswith("blocks.server"):
    from tests.faults import seams

    seams.install(is_node="serve" in sys.orig_argv)
