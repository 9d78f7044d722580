"""`call/1` carries Python's own names, so a rename would break a cluster in mid-upgrade."""

import ast
from pathlib import Path

import aenv
from aenv import errors
from aenv.p2p.rpc import describe_error, rebuild_error
from aenv.sandbox.protocols import OwnershipLost

ARGUMENTS = {
    "commit": "snapshot_id",
    "count_usage": "teams",
    "credentials_changed": "",
    "describe": "sandbox_id",
    "discard": "sandbox_ids",
    "drain": "drained",
    "flush_audit_log": "",
    "forget_template": "template_id",
    "grant_quota": "team name quota claim node_id usage",
    "info": "",
    "is_here": "sandbox_id",
    "kill_matching": "query",
    "metrics": "sandbox_ids",
    "resume": "sandbox_id timeout reboot size source request",
    "secret_changed": "team secret_id",
    "select": "query most",
    "signer": "method query_string",
    "start": "source snapshot_id preview cold_boot settings parent count request",
    "taken": "sandbox_id",
}
ERRORS = """
    AenvError AlreadyExists BadGateway Busy Conflict Damaged Forbidden GuestDiskFull GuestError
    GuestGone GuestUnresponsive HostError InvalidRequest NewerFormat NotFound PortClosed
    SandboxEnded TooLarge Unauthenticated Unavailable Unsupported VmmError
"""


def provided(module):
    """Each method that the module provides, with the arguments that its caller must name."""
    nodes = list(ast.walk(module))
    handlers = {node.name: node for node in nodes if isinstance(node, ast.AsyncFunctionDef)}
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(attr="provide"), [ast.Constant(method), handler]):
                handler, *bound = handler.args if isinstance(handler, ast.Call) else [handler]
                declared = handlers[_last_name(handler)].args
                required = declared.args[: len(declared.args) - len(declared.defaults)]
                names = [each.arg for each in required]
                yield method, " ".join([name for name in names if name != "self"][len(bound) :])


def _last_name(expression):
    return ast.unparse(expression).rpartition(".")[2]


def test_methods_keep_their_names_and_arguments():
    sources = (path.read_text() for path in Path(aenv.__file__).parent.rglob("*.py"))
    modules = (ast.parse(source) for source in sources if ".provide(" in source)
    assert dict(pair for module in modules for pair in provided(module)) == ARGUMENTS


def test_errors_keep_their_names():
    assert set(ERRORS.split()) <= vars(errors).keys()


def test_a_renamed_error_keeps_its_name_between_nodes():
    failure = describe_error(OwnershipLost("s", None))
    assert failure.kinds == ["Overtaken", "Unavailable", "AenvError"]
    assert type(rebuild_error(failure)) is OwnershipLost
