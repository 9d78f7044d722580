"""Sharing of cached frames between block servers, over TLS. May import `storage`, but not iroh."""
