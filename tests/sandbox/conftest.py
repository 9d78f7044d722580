from tests.support.module_node import start_module_node  # noqa: F401
