"""A Dockerfile, as `aenv build` plans it, and its words as the node expands those of an SDK."""

from contextlib import suppress
from pathlib import Path

from aenv.build_plan import Plan, Stage
from aenv.client.dockerfile.context import Context
from aenv.client.dockerfile.parser import decode, parse_dockerfile
from aenv.client.dockerfile.planner import Base, Options, make_plan
from aenv.errors import InvalidRequest
from aenv.image_config import ImageConfig
from aenv.template.builds.expander import expand

VARIABLES = {"A": "one two", "EMPTY": ""}
# The lexer is known to backtrack over many, which the node's limit on its CPU ends.
MAX_WILDCARDS = 8


def find_base(name: str) -> Base:
    return Base(Stage(image=name), ImageConfig(Env=["B=image"], Cmd=["sh"]))


def check(data: bytes) -> None:
    if data.count(b"*") > MAX_WILDCARDS:
        return
    try:
        dockerfile = parse_dockerfile(decode(data))
    except InvalidRequest:
        return
    words = [word for x in dockerfile.stages for each in x.instructions for word in each.args]
    for escape in dockerfile.escape, None:
        for word in words:
            with suppress(ValueError):
                expand(word, VARIABLES, escape)
    with suppress(InvalidRequest):
        context = Context(Path(__file__).parent, None)
        plan = make_plan(dockerfile, context, find_base, Options(VARIABLES, secrets={"a"})).plan
        assert Plan.model_validate_json(plan.model_dump_json()) == plan  # The node accepts it.
