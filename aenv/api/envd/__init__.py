"""E2B's envd protocol, which the node serves for a guest's agent. It never imports `control`."""
