"""Virtual machines: drivers, isolation, networks, boot assets, and the agent with its client.

It imports only the modules at the top of `aenv`, and knows nothing of storage or sandboxes.
"""
