"""How a Dockerfile and its build context are read."""

import tarfile

import pytest

from aenv.client.dockerfile.context import Context
from aenv.client.dockerfile.parser import decode, parse_dockerfile
from aenv.errors import InvalidRequest

CLEAN = 'FROM debian\nENV A="b c"\nRUN make && make install\nCOPY a b /c/\nCMD ["serve", "a b"]\n'


def read(content, **arguments):
    return parse_dockerfile(decode(content), arguments)


def meaning(dockerfile):
    steps = [(step.kind, " ".join(step.args).split(), step.sources) for step in dockerfile.steps]
    return dockerfile.image, steps, dockerfile.start_command


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.strip().encode(),
        CLEAN.replace("FROM", "from").replace("RUN", "  Run").replace("COPY", "copy").encode(),
        CLEAN.replace("&& ", "&& \\ \r\n  # why\r\n\r\n  ").encode(),
        ("# escape=`\n" + CLEAN.replace("&& ", "&& `\n")).encode(),
        CLEAN.replace("debian", "--platform=linux/amd64 debian as one\nEXPOSE 80").encode(),
    ],
    ids=["crlf", "bom", "utf-16", "no-newline", "lower-case", "continued", "escape", "described"],
)
def test_variants_mean_the_same(variant):
    assert meaning(read(variant)) == meaning(read(CLEAN.encode()))
    assert read(variant).start_command == "serve 'a b'"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("HEALTHCHECK CMD true", "HEALTHCHECK is not supported"),
        ("onbuild RUN true", "ONBUILD is not supported"),
        ("RNU true", "unknown instruction: RNU"),
        ("FROM alpine", "multi-stage"),
        ("COPY --from=other a b", "COPY --from is not supported"),
        ("RUN --mount=type=cache,target=/x true", "RUN --mount is not supported"),
        ("ADD https://example.com/a /a", "URL is not supported"),
        ("COPY --chmod=u+x a b", "octal"),
        ("COPY a", "a source and a destination"),
        ("WORKDIR", "needs an argument"),
        ("ENV A='b", "failed to process"),
        ("ENV A", "two arguments"),
        ("RUN caf\xe9", "not in UTF-8"),
    ],
)
def test_what_is_not_supported_is_refused_with_its_line(line, words):
    with pytest.raises(InvalidRequest, match=f"^line 4: .*{words}"):
        read(f"FROM debian\nRUN a \\\n  b\n{line}\n".encode("latin-1"))


def test_arguments_reach_from():
    content = b"ARG V=1\nFROM python:$V\nARG V\nCOPY $V.txt .\n"
    dockerfile = read(content, V="3.12", TYPO="x")
    assert (dockerfile.image, dockerfile.steps[1].sources) == ("python:3.12", ["3.12.txt"])
    assert dockerfile.warnings == ["no ARG takes --build-arg TYPO"]


def test_the_context_keeps_to_its_folder_and_its_ignore_file(tmp_path):
    folder = tmp_path / "context"
    (folder / "src/cache").mkdir(parents=True)
    for path in ["src/a.py", "src/cache/junk", "src/cache/keep", "secret", "../outside"]:
        (folder / path).write_text(path)
    (folder / "link").symlink_to("../outside")
    (folder / ".dockerignore").write_bytes(b"secret\r\n**/cache\r\n!src/cache/keep\r\n")
    with tarfile.open(folder / "packed.tgz", "w:gz") as archive:
        archive.add(folder / "secret", "secret")

    def select(line):
        (step,) = read(f"FROM x\n{line}".encode()).steps
        return Context(folder, folder / "Dockerfile").select(step)

    assert list(select("COPY src /app").files) == ["a.py", "cache/keep"]
    assert select("COPY /src/*.py /app").source == "a.py"
    before = select("COPY src /app").digest()
    (folder / "src/a.py").touch()
    assert select("COPY src /app").digest() == before
    (folder / "src/a.py").chmod(0o755)
    assert select("COPY src /app").digest() != before
    for line, words in {
        "COPY secret /": "excluded by .dockerignore",
        "COPY missing /": "is not in",
        "COPY ../outside /": "is outside",
        "COPY link /": "is outside",
        "ADD packed.tgz /": "ADD of an archive",
    }.items():
        with pytest.raises(InvalidRequest, match=f"^line 2: .*{words}"):
            select(line)
    (folder / ".dockerignore").write_text("*\n!src/a.py\n")
    assert list(select("COPY src /app").files) == ["a.py"]


def test_the_platform_arguments_are_predefined():
    dockerfile = read(b"FROM --platform=$BUILDPLATFORM debian\nARG TARGETARCH\n")
    assert [step.args for step in dockerfile.steps] == [["TARGETARCH", "amd64"]]


@pytest.mark.parametrize("name", ["PATH", "JAVA_HOME"])
def test_a_copied_here_document_is_refused_what_only_the_image_knows(name):
    content = f"FROM debian\nENV PATH=/opt/bin:$PATH\nCOPY <<EOF /file\n${name}\nEOF\n"
    with pytest.raises(InvalidRequest, match=f"line 3.*{name} depends on the image"):
        read(content.encode())
