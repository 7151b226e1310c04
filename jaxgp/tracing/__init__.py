"""A function as a graph of operations: its layers, its faster forms, and what it computes."""
