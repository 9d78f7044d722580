"""Python 2.45, which uses the older routes, and JavaScript."""

import pytest

from tests.api.helpers import run_smoke_test

pytestmark = pytest.mark.vm


@pytest.mark.parametrize("name", ["python-2.45", "javascript"])
def test_three_variables_are_enough(node, tidy, name):
    assert node.variables.keys() == {"E2B_API_URL", "E2B_SANDBOX_URL", "E2B_API_KEY"}
    run_smoke_test(name, node.variables)
