"""What the cache of build steps saves."""

import os
import tempfile
from functools import partial

import trio
from e2b import Template, wait_for_port

from aenv.bench.context import Bench
from aenv.bench.rows import Row, Series
from aenv.config import MIB


async def rebuild(bench: Bench) -> list[Row]:
    node, first, again = bench.node, Series("first build"), Series("aenv")
    with tempfile.TemporaryDirectory() as context:
        for _ in range(bench.few_rounds):
            # New bytes, so that each round's first build finds nothing cached.
            await trio.Path(context, "data").write_bytes(os.urandom(10 * MIB))
            template = (
                Template(file_context_path=context)
                .from_base_image()
                .copy("data", "data")
                .run_cmd("sha256sum data > sum && sleep 5")  # The wait stands for a download.
                .set_start_cmd("python3 -m http.server 8000", wait_for_port(8000))
            )
            build = partial(Template.build, template, "rebuilt", **node.options)
            await first.time(node.call(build))
            await again.time(node.call(build))
    return [Row("unchanged rebuild of a template", "ms", again, first, at_most=0.1)]
