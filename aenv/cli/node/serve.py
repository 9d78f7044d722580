"""Commands that run a node, and say how to reach it."""

import shlex

from aenv.cli.options import ClusterOption, ConfigOption, HomeOption, ListenOption, StoreOption
from aenv.config import load_config
from aenv.home import read_client_variables


def serve(
    home: HomeOption = None,
    listen: ListenOption = None,
    store: StoreOption = None,
    cluster: ClusterOption = None,
    config: ConfigOption = None,
) -> None:
    """Run a node. SIGTERM or Ctrl-C pauses its sandboxes and stops it."""
    from aenv.node.serve import run_node

    run_node(load_config(config, home=home, listen=listen, store=store, cluster=cluster))


def env(home: HomeOption = None, config: ConfigOption = None) -> None:
    """Print the variables that point the E2B SDKs at a node: eval "$(aenv env)"."""
    for name, value in read_client_variables(load_config(config, home=home).home).items():
        print(f"export {name}={shlex.quote(value)}")
