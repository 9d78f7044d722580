"""Self-hosted microVM sandboxes for agentic reinforcement learning."""
