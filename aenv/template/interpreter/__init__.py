"""The server of `code-interpreter-v1`. It runs in the guest, and the node never imports it."""
