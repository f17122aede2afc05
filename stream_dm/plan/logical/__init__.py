"""The logical plan: one file for each kind of node, which also says how the node is lowered."""
