"""Tar streams for copying files to and from a sandbox or a volume. May import `client.envd`."""
