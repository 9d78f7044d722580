"""How a Dockerfile and its build context become a plan. `tests/dockerfiles` checks the results."""

import pytest

from aenv.build_plan import Plan, Stage
from aenv.client.dockerfile.context import Context
from aenv.client.dockerfile.parser import decode, parse_dockerfile
from aenv.client.dockerfile.planner import Base, Options, make_plan
from aenv.errors import InvalidRequest
from aenv.image_config import ImageConfig
from tests.cli.helpers import error_of

CLEAN = 'FROM debian\nENV A="b c"\nRUN make && make install\nCOPY a b /c/\nCMD ["serve", "a b"]\n'
IMAGE = ImageConfig(Env=["PATH=/bin", "JAVA_HOME=/jdk"], WorkingDir="/w", Cmd=["sh"])


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "context").mkdir()
    for name in "a", "b":
        (folder / name).write_text(name)
    return folder


@pytest.fixture
def plan(folder):
    def plan(content, target=None, secrets=(), **arguments):
        dockerfile = parse_dockerfile(decode(content.encode() if type(content) is str else content))
        context, options = (
            Context(folder, folder / "Dockerfile"),
            Options(arguments, target, secrets),
        )
        planned = make_plan(dockerfile, context, lambda x: Base(Stage(image=x), IMAGE), options)
        assert Plan.model_validate_json(planned.plan.model_dump_json()) == planned.plan
        return planned

    return plan


@pytest.fixture
def uploaded(plan):
    def uploaded(line):
        (upload,) = plan(f"FROM x\n{line}").uploads.values()
        return upload.files

    return uploaded


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.strip().encode(),
        CLEAN.replace("FROM", "from").replace("RUN", "  Run").replace("COPY", "copy").encode(),
        CLEAN.replace("&& ", "&& \\ \r\n  # why\r\n\r\n").encode(),
        ("# escape=`\n" + CLEAN.replace("&& ", "&& `\n")).encode(),
        ("# syntax=docker/dockerfile:1.7-labs\n" + CLEAN).encode(),
        CLEAN.replace("debian", "--platform=linux/amd64 debian as one\nMAINTAINER x").encode(),
    ],
    ids=["crlf", "bom", "utf-16", "unended", "lower", "continued", "escape", "syntax", "described"],
)
def test_variants_mean_the_same(plan, variant):
    assert repr(plan(variant).plan) == repr(plan(CLEAN).plan)  # As the cache sees it.
    assert plan(variant).plan.config.start_command == "serve 'a b'"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("RNU true", "unknown instruction: RNU"),
        ("RUN --mount=type=ssh true", "RUN --mount=type=ssh is not supported"),
        ("RUN --mount=type=cache,target=/x,from=a true", "option from of RUN --mount=type=cache"),
        ("RUN --mount=type=secret,id=k,required true", "secret k is required"),
        ("RUN --mount=target=/ true", "a target other than /"),
        ("RUN --security=insecure true", "RUN --security=insecure is not supported"),
        ("RUN --device=nvidia.com/gpu true", "RUN --device is not supported"),
        ("RUN " + "".join(f"--mount=type=cache,dst=/{n} " for n in range(11)) + "x", "at most 10"),
        ("ADD https://example.com/a.git#main /a", "ADD of a Git repository is not supported"),
        ("ADD --checksum=md5:1 https://example.com/a /a", "invalid checksum"),
        ("COPY https://example.com/a /a", "use ADD"),
        ("FROM --platform=linux/arm64 debian", "linux/arm64 is not supported"),
        ("ONBUILD RUN <<END", "ONBUILD with a here-document is not supported"),
        ("ONBUILD FROM x", "not allowed"),
        ("COPY --from=$A a b", "takes no variable"),
        ("COPY --from=0 a b", "must come before"),
        ("COPY --chmod=u+q a b", "neither octal"),
        ("COPY [a b", "malformed"),
        ("COPY <<END /a\nEND ", "no space before or after"),
        ("COPY a", "a source and a destination"),
        ("EXPOSE 70000", "takes ports"),
        ("HEALTHCHECK --interval=5 CMD true", "not a duration"),
        ("WORKDIR", "needs an argument"),
        ("ENV A='b", "failed to process"),
        ("ENV A", "two arguments"),
        ("RUN caf\xe9", "not in UTF-8"),
    ],
)
def test_what_is_not_supported_is_refused_with_its_line(plan, line, words):
    with pytest.raises(InvalidRequest, match=f"^line 4: .*{words}"):
        plan(f"FROM debian\nRUN a \\\n  b\n{line}\n".encode("latin-1"))


def test_another_front_end_is_refused(plan):
    with pytest.raises(InvalidRequest, match=r"^line 2: the syntax example/lang:1 is not"):
        plan("# escape=`\n# syntax=example/lang:1\nFROM debian")


def test_arguments_reach_from(plan):
    planned = plan("ARG V=1\nFROM python:$V\nARG V\nCOPY a $V.txt\n", V="3.12", TYPO="x")
    (stage,) = planned.plan.stages
    assert (stage.image, stage.steps[0].destination) == ("python:3.12", "/w/3.12.txt")
    assert planned.warnings == ["no ARG takes --build-arg TYPO"]
    assert planned.plan.config.env == IMAGE.env


def test_the_predefined_arguments(plan):
    text = "FROM --platform=$BUILDPLATFORM debian\nARG TARGETARCH\nRUN true"
    (run,) = (planned := plan(text, no_proxy="x")).plan.steps
    assert (run.env[-1], run.proxies) == ("TARGETARCH=amd64", ["NO_PROXY=x", "no_proxy=x"])
    assert (repr(planned.plan), planned.warnings) == (repr(plan(text).plan), [])


def test_only_the_stages_that_the_target_needs_are_planned(plan):
    text = """FROM one AS a
        FROM two AS unused
        COPY missing /
        FROM a AS b
        CMD b
        FROM b
        COPY --from=three /x /x
        RUN --mount=from=three,target=/y true"""
    planned = plan(text)
    bases = [stage.image or stage.parent for stage in planned.plan.stages]
    assert (bases, planned.sets_command) == (["one", 0, "three", 1], True)
    assert [step.sources for step in planned.plan.steps] == [[2], [2]]
    assert (len((first := plan(text, "A")).plan.stages), first.sets_command) == (1, False)
    with pytest.raises(InvalidRequest, match="no stage c; there are: a, unused, b"):
        plan(text, "c")


def test_a_copied_here_document_expands_the_images_variables(uploaded):
    files = uploaded("ENV PATH=/opt/bin:$PATH\nCOPY <<EOF /file\n$PATH '$JAVA_HOME'\nEOF\n").files
    assert files["EOF"].content == b"/opt/bin:/bin '/jdk'\n"


def test_the_context_keeps_to_its_folder_and_its_ignore_file(folder, uploaded):
    (folder / "src/cache").mkdir(parents=True)
    for path in ["src/a.py", "src/cache/junk", "src/cache/keep", "secret", "../outside"]:
        (folder / path).write_text(path)
    (folder / "link").symlink_to("../outside")
    (folder / "absolute").symlink_to(folder.parent / "outside")
    (folder / "to-secret").symlink_to("secret")
    (folder / ".dockerignore").write_bytes(b"secret\r\n**/cache\r\n!src/cache/keep\r\n")

    assert list(uploaded("COPY src /app").files) == [
        "src",
        "src/a.py",
        "src/cache",
        "src/cache/keep",
    ]
    assert list(uploaded("COPY /src/*.py /app").files) == ["src", "src/a.py"]
    assert list(uploaded("COPY --exclude=cache src /app").files) == ["src", "src/a.py"]
    before = uploaded("COPY src /app").digest()
    (folder / "src/a.py").touch()
    assert uploaded("COPY src /app").digest() == before
    (folder / "src/a.py").chmod(0o755)
    assert uploaded("COPY src /app").digest() != before
    for line, words in {
        "COPY secret /": "excluded by .dockerignore",
        "COPY to-secret /": "excluded by .dockerignore",
        "COPY missing /": "is not in",
        "COPY ../outside /": "is not in",
        "COPY link /": "is not in",
        "COPY absolute /": "is not in",
    }.items():
        with pytest.raises(InvalidRequest, match=f"^line 2: .*{words}"):
            uploaded(line)
    (folder / ".dockerignore").write_text("*\n!src/a.py\n")
    assert list(uploaded("COPY src /app").files) == ["src", "src/a.py"]


@pytest.mark.parametrize(
    ("sources", "names"),
    [("[^a]", ["b"]), ("[!a]", ["a"]), ("a lock*", ["a"]), ("?", ["a", "b"]), ("[b-z]*", ["b"])],
)
def test_patterns_are_gos(uploaded, sources, names):
    assert list(uploaded(f"COPY {sources} /x/").files) == names


def test_a_node_that_is_away_is_no_fault_of_the_dockerfile(folder, monkeypatch):
    (folder / "Dockerfile").write_text("FROM debian")
    monkeypatch.setenv("E2B_API_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("E2B_API_KEY", "e2b_key")
    assert error_of("build", folder, "--name=x").startswith("cannot reach the node")


def test_a_plan_holds_no_configuration_that_would_be_ignored():
    with pytest.raises(ValueError, match="the field Workdir is not supported"):
        Plan.model_validate_json('{"stages": [{}], "config": {"User": "app", "Workdir": "/a"}}')
