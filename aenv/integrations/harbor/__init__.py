"""Runs Harbor's tasks on aenv: `harbor run --env aenv.integrations.harbor:AenvEnvironment`.

Only `environment` imports Harbor, which needs a newer Python than the rest of aenv does.
"""


def __getattr__(name: str) -> object:
    if name != "AenvEnvironment":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from aenv.integrations.harbor.environment import AenvEnvironment

    return AenvEnvironment
