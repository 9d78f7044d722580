"""`aenv doctor`: checks each part of a node by itself. It may import the node's own code."""
