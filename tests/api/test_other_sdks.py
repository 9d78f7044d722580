"""Python 2.45, which uses the older routes, and JavaScript."""

import pytest

from tests.api.helpers import run_smoke_test

pytestmark = pytest.mark.vm


@pytest.mark.parametrize("name", ["python-2.45", "javascript"])
def test_the_printed_variables_are_enough(node, tidy, name):
    urls = dict.fromkeys(["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"], node.url)
    assert node.variables == {**urls, "E2B_API_KEY": node.key}
    run_smoke_test(name, node.variables)
