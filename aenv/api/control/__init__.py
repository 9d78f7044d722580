"""The control plane: E2B's REST API and aenv's additions. It may import what `api` may."""
