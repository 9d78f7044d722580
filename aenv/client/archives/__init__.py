"""The tar streams that `aenv cp` sends and receives. They may import `client.envd`."""
