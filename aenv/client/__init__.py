"""What talks to a node, and the Dockerfile front end.

It prints nothing, and imports neither the server, typer nor rich; only `config`, `errors`, `home`.
"""
