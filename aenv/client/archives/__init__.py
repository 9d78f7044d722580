"""The tar streams that the commands that copy send and receive. They may import `client.envd`."""
