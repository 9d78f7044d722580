"""`aenv bench`."""

import json
import logging
import secrets
from typing import Annotated

import typer

from aenv.cli.options import ConfigOption
from aenv.cli.output import print_status
from aenv.config import load_config
from aenv.errors import InvalidRequest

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
    report: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Write a page to paste into an issue, sized to this host. - is standard output.",
        ),
    ] = None,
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
    logging.basicConfig(format="%(message)s" if soak is None else "%(asctime)s %(message)s")
    logging.getLogger("aenv.bench").setLevel(logging.INFO)
    if report is not None and (soak is not None or against):
        raise InvalidRequest("--report cannot go with --soak or --against")
    if report == "-" and as_json:
        raise InvalidRequest("--report - and --json would both print; give --report a file")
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

    if report is None:
        result = run_bench(load_config(config), only or (), rounds, against)
        print(json.dumps(result.as_json(), indent=2) if as_json else result.as_text())
        raise typer.Exit(result.exit_status(check=check))
    from aenv.bench.page.destination import open_destination
    from aenv.bench.page.render import render

    with open_destination(report) as file:
        result = run_bench(
            load_config(config),
            only or (),
            rounds,
            None,
            lambda so_far: file.save_draft(render(so_far)),
        )
        is_saved = file.save(render(result))
    if as_json:
        print(json.dumps(result.as_json(), indent=2))
    if is_saved and report != "-":
        print_status(f"Wrote {report}")
    raise typer.Exit(result.exit_status(check=check) or int(not is_saved))
