"""Everything that happens on a node, over SSH."""
