"""Commands for nodes. Only those that run on a node's host may import the server."""
