"""Commands that manage sandboxes, and that work inside one. They may import `client`."""
