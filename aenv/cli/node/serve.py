"""`aenv serve`, and the commands that show its settings: `aenv config` and `aenv env`."""

import gc
import json
import shlex

import typer

from aenv.cli.options import ClusterOption, ConfigOption, HomeOption, ListenOption, StoreOption
from aenv.config import gather_settings, load_config, may_hold_secret, validate
from aenv.home import read_client_variables

COMMENT_COLUMN = 40


def serve(
    home: HomeOption = None,
    listen: ListenOption = None,
    store: StoreOption = None,
    cluster: ClusterOption = None,
    config: ConfigOption = None,
) -> None:
    """Run a node. SIGTERM or Ctrl-C pauses its sandboxes and stops it."""
    gc.disable()  # It would take a fifth of the imports' time. The node turns it on again.
    from aenv.node.serve import run_node

    run_node(load_config(config, home=home, listen=listen, store=store, cluster=cluster))


def env(home: HomeOption = None, config: ConfigOption = None) -> None:
    """Print the variables that point the E2B SDKs at a node: eval "$(aenv env)"."""
    for name, value in read_client_variables(load_config(config, home=home).home).items():
        print(f"export {name}={shlex.quote(value)}")


def show_config(
    home: HomeOption = None,
    listen: ListenOption = None,
    store: StoreOption = None,
    cluster: ClusterOption = None,
    config: ConfigOption = None,
) -> None:
    """Print as TOML the settings that `aenv serve` would use, and where each comes from."""
    sources = gather_settings(config, home=home, listen=listen, store=store, cluster=cluster)
    settings = validate(sources)
    for key, value in settings.model_dump(mode="json").items():
        if key == "store" and value is not None:
            value = settings.store_location  # A relative path would mean another folder elsewhere.
        if value is None:
            line = f"# {key} is not set"
        elif may_hold_secret(value):
            line = f"# {key} is hidden: it may hold a secret"
        else:
            line = f"{key} = {json.dumps(value, ensure_ascii=False)}"  # As TOML spells these too.
        origin = sources[key].origin if key in sources else "default"
        typer.secho(f"{line:{COMMENT_COLUMN}} # {origin}", bold=key in sources)
