"""The control plane: E2B's REST API, and aenv's additions to it."""
