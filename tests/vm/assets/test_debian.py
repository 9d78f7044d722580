from types import SimpleNamespace

import pytest

from aenv.vm.assets.debian import Mirror, Source

PUBLIC = [Source("http://public", suite) for suite in ("bookworm", "bookworm-security")]
OWN = [Source("http://own", source.suite) for source in PUBLIC]


@pytest.mark.parametrize(
    ("on_host", "chosen"),
    [
        (OWN, OWN),
        (OWN[:1], [OWN[0], PUBLIC[1]]),
        ([Source("http://own", "trixie")], PUBLIC),
    ],
    ids=["both", "no security mirror", "another release"],
)
def test_the_sources_always_include_the_one_with_the_kernel(tmp_path, on_host, chosen):
    printed = {
        "apt-get": [f"{source.uri} {source.suite}" for source in on_host],
        "mmdebstrap": [str(source) for source in PUBLIC],
    }
    shell = SimpleNamespace(run=lambda program, *_: printed[program])
    assert Mirror(shell, tmp_path).sources == chosen
