"""`aenv bench`."""

import json
import logging
import secrets
from importlib.util import find_spec
from typing import Annotated

import typer

from aenv.cli.options import ConfigOption
from aenv.config import load_config
from aenv.errors import HostError, InvalidRequest

DEFAULT_ROUNDS = 9
MAX_SOAK_MINUTES = 7 * 24 * 60


def bench(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Fail if a target is missed.")] = False,
    only: Annotated[
        list[str] | None, typer.Option(metavar="SCENARIO", help="Run just this; may be repeated.")
    ] = None,
    rounds: Annotated[
        int,
        typer.Option(
            min=1, help="Slow scenarios run a third as many. Below 9, large ones shrink too."
        ),
    ] = DEFAULT_ROUNDS,
    against: Annotated[
        str | None,
        typer.Option(metavar="REF", help="Also run the nodes of this commit, and compare."),
    ] = None,
    soak: Annotated[
        float | None,
        typer.Option(
            metavar="MINUTES",
            min=0,
            max=MAX_SOAK_MINUTES,
            help="Measure nothing: use three nodes at random under one fault after another.",
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="Of the soak's choices. By default a new one.")
    ] = None,
    fault: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Soak under just this fault; may be repeated."),
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Measure a node of its own, beside the bare VMM doing the same."""
    if find_spec("e2b") is None:
        raise HostError("the benchmark needs the E2B SDK; run `pip install e2b`")
    logging.basicConfig(format="%(message)s" if soak is None else "%(asctime)s %(message)s")
    logging.getLogger("aenv.bench").setLevel(logging.INFO)
    if soak is not None:
        if only or check or against or rounds != DEFAULT_ROUNDS:
            raise InvalidRequest("--soak cannot go with --only, --check, --against or --rounds")
        from aenv.bench.soak.run import run_soak

        seed = secrets.randbits(32) if seed is None else seed
        soaked = run_soak(load_config(config), soak, seed, fault or ())
        print(json.dumps(soaked.as_json(), indent=2) if as_json else soaked.as_text())
        raise typer.Exit(1 if soaked.losses else 0)
    if seed is not None or fault:
        raise InvalidRequest("--seed and --fault need --soak")
    from aenv.bench.runner import run_bench

    report = run_bench(load_config(config), only or (), rounds, against)
    print(json.dumps(report.as_json(), indent=2) if as_json else report.as_text())
    raise typer.Exit(1 if report.failures or (check and report.misses_a_target) else 0)
