"""The web console at `/ui`, and what keeps guests' pages away from it."""
