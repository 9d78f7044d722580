"""`aenv build`, against a real node."""

import subprocess

import pytest

from tests.support.harness import AENV, run


def build(*arguments):
    return subprocess.run([*AENV, "build", *arguments], capture_output=True, text=True)


@pytest.mark.vm
def test_aenv_build(node, tidy, tmp_path):
    name = "cli-build"
    (tmp_path / "src").mkdir()
    (tmp_path / "src/run.sh").write_text("echo ran")
    text = r"""from e2bdev/base
arg WHO=nobody
env GREETING="hello $WHO" \
    PRICE='$5'
workdir /app
copy --chmod=755 src ./bin
copy --chown=user <<END note
for $WHO
END
run <<END
echo "$WHO $(whoami)" > built
echo live output
END
run <<END
#!/usr/bin/env python3
import multiprocessing  # With `spawn`, the child reads the script again.
def write():
    open("script", "w").write("python")
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=write).start()
END
expose 80
cmd touch started; sleep 999
"""
    (tmp_path / "Dockerfile").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    options = ["--name", name, "--build-arg", "WHO=it's me", "--ready-cmd", "test -e started"]
    done = build(tmp_path, *options)
    assert (done.returncode, done.stdout) == (0, f"{name}\n"), done.stderr
    assert "live output\n" in done.stderr

    script = "printenv GREETING PRICE WHO; bin/run.sh; stat -c %U bin/* note; cat note built script"
    assert run(node.create(name), script).split("\n") == [
        *("hello it's me", "$5", "ran", "root", "user", "for it's me", "it's me root", "python")
    ]

    (tmp_path / "Dockerfile").write_text("FROM e2bdev/base\n\nRUN exit 4\n")
    done = build(tmp_path / "Dockerfile", "--name", name)
    assert done.returncode == 1
    assert done.stderr.endswith("'exit 4': exit status 4 in step 1 (line 3)\n")
