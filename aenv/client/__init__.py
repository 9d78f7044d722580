"""What talks to a node, and the Dockerfile front end.

It prints nothing and uses neither typer nor rich. It may import `config`, `errors` and `home`.
"""
