"""The stock SDKs' `Volume`, with nothing but the variables that `aenv env` prints."""

from pathlib import Path

import pytest

from tests.api.helpers import run_smoke_test

pytestmark = pytest.mark.vm


@pytest.mark.parametrize(
    "sdk", ["python", "javascript", pytest.param("python-2.45", marks=pytest.mark.slow)]
)
def test_the_whole_api(node, tidy, sdk):
    run_smoke_test(sdk, node.variables, Path(__file__).with_name("sdk_volumes"))
