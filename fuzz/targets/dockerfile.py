"""A Dockerfile, as `aenv build` reads it and as the node then expands its words."""

from contextlib import suppress

from aenv.client.dockerfile.parser import decode, parse_dockerfile
from aenv.errors import InvalidRequest
from aenv.template.builds.recipe import Recipe

VARIABLES = {"A": "one two", "EMPTY": ""}


def check(data: bytes) -> None:
    try:
        dockerfile = parse_dockerfile(decode(data), VARIABLES)
    except InvalidRequest:
        return
    words = [word for step in dockerfile.steps if step.kind != "RUN" for word in step.args]
    for escape in dockerfile.escape, None:  # The latter is how an SDK's words are read.
        recipe = Recipe(dockerfile.image, None, (), escape=escape)
        for word in words:
            with suppress(InvalidRequest):
                recipe.expand(word, VARIABLES)
