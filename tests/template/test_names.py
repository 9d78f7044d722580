"""Names and tags: when they appear and move, and how they are listed."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import BuildException, SandboxException, Template, TemplateException

from tests.support.harness import BASE_CPUS, eventually, run

pytestmark = [pytest.mark.vm, pytest.mark.usefixtures("tidy")]


def template_with(word):
    return Template().from_base_image().set_envs({"WORD": word})


def everything(pages):
    items = []
    while pages.has_next:
        items += pages.next_items()
    return items


def test_a_name_can_be_rebuilt_while_sandboxes_use_it(node, build, name):
    build(template_with("old"), name)
    old = node.create(name)
    build(template_with("new"), name)
    old.pause()
    assert run(node.create(name), "echo $WORD") == "new"
    assert run(old.connect(), "echo $WORD") == "old"


@pytest.mark.slow
def test_six_builds_of_one_name_at_once_leave_one_usable_template(node, build, name):
    words = [f"{name}-{n % 3}" for n in range(6)]
    with ThreadPoolExecutor(6) as pool:
        logs = list(pool.map(lambda word: build(template_with(word), name), words))
    assert (
        sum("Restoring the machine" in log for log in logs) == 3
    )  # Identical builds share their work.
    assert run(node.create(name), "echo $WORD") in words
    assert [each.names for each in everything(Template.list(limit=2))].count([name]) == 1
    builds = everything(Template.list_builds(name, limit=4))
    assert [each.status.value for each in builds] == ["ready"] * 6
    assert [each.tags for each in builds].count(["default"]) == 1


def test_a_name_does_not_exist_before_its_build_succeeds(node, name):
    template = Template().from_base_image().run_cmd("echo begun; sleep 2; exit 1")
    started = Template.build_in_background(template, name)
    assert not Template.exists(name)
    eventually(lambda: Template.get_build_status(started).status.value == "error")
    assert not Template.exists(name)
    assert [each.status.value for each in everything(Template.list_builds(name))] == ["error"]


def test_tags(node, name):
    name = f"team/{name}"
    first = Template.build(template_with("old"), f"{name}:V1", tags=["stable"])
    assert first.tags == ["v1", "stable"]
    assert Template.exists(name)
    assert not Template.exists(f"{name}:default")
    with pytest.raises(SandboxException, match="was not found"):
        node.create(name)

    second = Template.build(template_with("new"), name)
    assert Template.assign_tags(name, ["stable", "v2"]).build_id == second.build_id
    Template.remove_tags(name, "v2")
    assert {tag.tag: tag.build_id for tag in Template.get_tags(first.template_id)} == {
        "v1": first.build_id,
        "stable": second.build_id,
        "default": second.build_id,
    }
    assert run(node.create(f"{name}:stable"), "echo $WORD") == "new"
    assert run(node.create(f"{name}:{first.build_id}"), "echo $WORD") == "old"
    (resolved,) = everything(Template.list_builds(name, tags=["v1"]))
    assert resolved.build_id == first.build_id

    for bad in ["no spaces", str(uuid.uuid4())]:
        with pytest.raises(TemplateException, match="invalid tag"):
            Template.assign_tags(name, bad)
    with pytest.raises(TemplateException, match="was not found"):
        Template.assign_tags(f"{name}:v9", "latest")


def test_describe_and_delete(node, build, name):
    built = Template.build(template_with("old"), name)
    with pytest.raises(BuildException):
        build(Template().from_base_image().run_cmd("false"), name)
    info = Template.get_info(name)
    assert (info.build_count, info.build_status.value) == (2, "error")
    assert info.default_build.build_id == built.build_id
    assert (info.default_build.cpu_count, info.default_build.memory_mb) == (BASE_CPUS, 512)
    assert Template.get_info("base").default_build.disk_size_mb == 10240

    sandbox = node.create(name)
    assert Template.delete(name)
    assert not Template.exists(name)
    assert not Template.delete(name)
    assert node.api.get(f"/templates/{name}/builds").status_code == 404
    assert run(sandbox, "echo $WORD") == "old"
