"""The handlers, by resource. Their docstrings are the OpenAPI summaries; none imports Quart."""
