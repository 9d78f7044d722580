"""`aenv config`."""

import json

import typer

from aenv.cli.options import ClusterOption, ConfigOption, HomeOption, ListenOption, StoreOption

COMMENT_COLUMN = 40


def show_config(
    home: HomeOption = None,
    listen: ListenOption = None,
    store: StoreOption = None,
    cluster: ClusterOption = None,
    config: ConfigOption = None,
) -> None:
    """Print as TOML the settings that `aenv serve` would use, and where each comes from."""
    from aenv.config import gather_settings, may_hold_secret, validate

    given = gather_settings(config, home=home, listen=listen, store=store, cluster=cluster)
    settings = validate(given)
    for key, value in settings.model_dump(mode="json").items():
        if key == "store" and value is not None:
            value = settings.store_location  # A relative path would mean another folder elsewhere.
        if value is None:
            line = f"# {key} is not set"
        elif may_hold_secret(value):
            line = f"# {key} is hidden: it may hold a secret"
        else:
            line = f"{key} = {json.dumps(value, ensure_ascii=False)}"  # As TOML spells these too.
        origin = given[key].origin if key in given else "default"
        typer.secho(f"{line:{COMMENT_COLUMN}} # {origin}", bold=key in given)
