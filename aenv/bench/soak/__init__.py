"""Random operations on a cluster whose nodes are killed, judged by a model."""
