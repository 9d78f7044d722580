"""`aenv doctor`: try each part of a node by itself, with the node's own code."""
