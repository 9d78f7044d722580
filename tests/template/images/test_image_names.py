import pytest
from hypothesis import given
from hypothesis import strategies as st

from aenv.errors import InvalidRequest
from aenv.image_names import Name, is_loopback

PINNED = "@sha256:" + "0" * 64


@pytest.mark.parametrize(
    ("text", "full"),
    [
        ("python", "docker.io/library/python:latest"),
        (" python:3.12-slim\n", "docker.io/library/python:3.12-slim"),
        ("docker://index.docker.io/python", "docker.io/library/python:latest"),
        ("team/sweb.eval.x86_64.a__b-1:V1", "docker.io/team/sweb.eval.x86_64.a__b-1:V1"),
        ("localhost/app", "localhost/app:latest"),
        ("host:5000/a/b/c:1", "host:5000/a/b/c:1"),
        (f"images.example/app:1{PINNED}", f"images.example/app{PINNED}"),
    ],
)
def test_names_are_read_as_docker_reads_them(text, full):
    assert str(Name.parse(text)) == full


@pytest.mark.parametrize(
    "text", ["oci:/tmp/image", "docker-archive:a.tar", "dir:x", "docker-daemon:a", "/etc", "../a"]
)
def test_paths_and_other_transports_are_refused(text):
    with pytest.raises(InvalidRequest, match="opens no path"):
        Name.parse(text)


@pytest.mark.parametrize(
    "text",
    ["", "Upper", "a b", "--help", "a:", "a@sha256:12", "https://a.example/b", "a" * 600, "ü"],
)
def test_malformed_names_are_refused(text):
    with pytest.raises(InvalidRequest, match="invalid image name"):
        Name.parse(text)


def test_a_password_in_a_name_is_not_repeated():
    with pytest.raises(InvalidRequest) as refusal:
        Name.parse("me:hunter2@images.example/app")
    assert "hunter2" not in str(refusal.value)


@given(st.text("ab0._-:/@ ", max_size=20))
def test_the_full_form_of_a_name_is_the_same_name(text):
    try:
        name = Name.parse(text)
    except InvalidRequest:
        return
    assert Name.parse(str(name)) == name


def test_only_this_host_goes_without_tls():
    assert all(map(is_loopback, ["localhost:5000", "127.0.0.2", "[::1]:5000"]))
    assert not any(map(is_loopback, ["localhost.example", "127.0.0.1.example:5000", "10.0.0.1"]))
