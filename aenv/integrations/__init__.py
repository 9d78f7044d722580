"""Adapters for other tools. They are built on `client` alone."""
