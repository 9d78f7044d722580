"""Each way that a build fails names its cause and its step, and leaves the name as it was."""

import gzip
import signal

import httpx
import pytest
from e2b import BuildException, Template

from tests.support.harness import eventually, run
from tests.template.images.registry import USERNAME, busybox_layer, entry, gzipped, layer

pytestmark = pytest.mark.vm

DIGEST = "ab" * 32


def base():
    return Template().from_base_image()


def outcome(started, node):
    def ended():
        status = Template.get_build_status(started, **node.sdk)
        return status if status.status.value in ("ready", "error") else None

    return eventually(ended, "the build")


@pytest.fixture
def fail(node, name, tidy):
    """Fails a rebuild, and gives the step and the message."""
    good = Template.build(base().set_envs({"WORD": "old"}), name)

    def fail(template):
        reason = outcome(Template.build_in_background(template, name), node).reason
        return reason.step, reason.message

    yield fail
    assert [tag.build_id for tag in Template.get_tags(name)] == [good.build_id]
    assert run(node.create(name), "echo $WORD") == "old"


def test_bad_images(fail, registry, private_registry):
    def message_of(image, **login):
        step, message = fail(Template().from_image(image, **login))
        assert step == "base"
        assert image in message
        return message

    assert "not found" in message_of(f"{registry.address}/unknown")
    assert "arm64" in message_of(registry.push("arm", busybox_layer(), architecture="arm64"))

    tar = layer(entry("damaged", b"x" * 5000))
    image = registry.push("damaged-for-a-build", tar)
    registry.file_of(gzipped(tar)).write_bytes(gzip.compress(tar.replace(b"xxx", b"yyy"), 1))
    assert "layer 1/1" in message_of(image)

    message = message_of(f"{private_registry}/any", username=USERNAME, password="not-it")
    assert "credentials" in message
    assert "not-it" not in message


def test_failing_steps(fail):
    assert fail(Template().from_template("unknown")) == (
        "base",
        "the base: template 'unknown' was not found",
    )
    assert fail(base().set_envs({"A": "1"}).run_cmd("echo the cause >&2; exit 3")) == (
        "2",
        "failed to run command 'echo the cause >&2; exit 3': exit status 3 in step 2\n  the cause",
    )
    assert fail(base().run_cmd("ls", user="nobody-here"))[1] == (
        "failed to run command 'ls': command failed: unauthenticated: "
        "invalid username: 'nobody-here'"
    )
    assert fail(base().set_workdir("/etc/passwd"))[1] == (
        "step 1, WORKDIR: '/etc/passwd' exists, and is not a directory"
    )
    step, message = fail(base().run_cmd("echo c > /proc/sysrq-trigger; sleep 999", user="root"))
    assert step == "1"
    assert message.startswith("step 1, RUN: the guest ended")


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("${A#*a*a*a*a*a*a*b}", "expanding its variables took over 5 s of CPU"),
        ("${A//?/$A}", "expanding its variables took over 256 MiB of memory"),
        ("$A" * 11, "its variables expand to over 1048576 characters"),
        ("${NONE:?$A is it}", "a" * 994 + " is it"),
    ],
    ids=["time", "memory", "result", "message"],
)
def test_a_word_that_costs_too_much_to_expand_fails_only_its_build(fail, word, cause):
    template = base().set_envs({"A": "a" * 100_000}).set_envs({"B": word})
    assert fail(template) == ("2", f"step 2, ENV: {cause}")


def test_a_start_command_that_fails(fail):
    step, message = fail(base().set_start_cmd("echo no port; exit 9", "false"))
    assert step == "finalize"
    assert message.endswith("'echo no port; exit 9' ended with exit status 9\n  no port")


@pytest.fixture(scope="module")
def own_node(start_module_node):
    return start_module_node(ready_timeout="1s")


def test_a_ready_command_that_never_succeeds(own_node, build):
    node = own_node
    before = node.api.get("/templates/base/tags").json()
    with pytest.raises(BuildException, match=r"final step: the ready command 'false'.*within 1 s"):
        build(base().set_start_cmd("sleep 999", "false"), "base", on=node)
    assert node.api.get("/templates/base/tags").json() == before
    with node.create() as sandbox:
        assert run(sandbox, "echo usable") == "usable"


@pytest.mark.parametrize(
    ("how", "word"), [(signal.SIGTERM, "stopped"), (signal.SIGKILL, "died")], ids=["term", "kill"]
)
def test_a_build_ends_with_its_node(own_node, how, word):
    node = own_node
    started = Template.build_in_background(base().run_cmd("echo up; sleep 999"), "x", **node.sdk)
    log = lambda: [e.message for e in Template.get_build_status(started, **node.sdk).log_entries]  # noqa: E731
    eventually(lambda: "up" in log(), "the step")
    node.stop(how)
    node.start()
    assert f"{word} during the build" in outcome(started, node).reason.message
    assert "up" in log()
    assert not Template.exists("x", **node.sdk)


def test_an_upload_link_opens_only_its_own_file(node):
    link = node.api.get(f"/templates/any/files/{DIGEST}").json()
    assert link["present"] is False
    url = httpx.URL(link["url"])
    later = str(int(url.params["expires"]) + 1)
    for wrong in [
        url.copy_with(query=None),
        url.copy_set_param("expires", later),
        url.copy_with(path=f"/uploads/{'cd' * 32}"),
    ]:
        assert httpx.put(wrong, content=b"x").status_code == 401
    assert httpx.put(url, content=b"x").status_code == 200
    assert node.api.get(f"/templates/any/files/{DIGEST}").json()["present"] is True


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({}, 400, "either fromImage or fromTemplate"),
        ({"steps": [{"type": "EXPOSE", "args": []}]}, 400, "steps.0.type"),
        ({"steps": [{"type": "ENV", "args": ["A"]}]}, 400, "ENV takes pairs"),
        ({"steps": [{"type": "COPY", "args": ["a", "b"]}]}, 400, "needs a filesHash"),
        ({"startCmd": "a\0b"}, 400, "NUL"),
        ({"fromImage": "x", "fromImageRegistry": {"type": "aws", "awsRegion": "y"}}, 501, "'aws'"),
    ],
)
def test_a_bad_recipe_is_refused_and_does_not_use_up_the_build(node, name, body, status, words):
    asked = node.api.post("/v3/templates", json={"name": name}).json()
    path = f"/v2/templates/{asked['templateID']}/builds/{asked['buildID']}"
    reply = node.api.post(path, json=body)
    assert (reply.status_code, words in reply.json()["message"]) == (status, True), reply.text
    assert node.api.post(path, json={"fromTemplate": "unknown"}).status_code == 202
    assert node.api.post(path, json={"fromTemplate": "unknown"}).status_code == 409
