"""lowbit's own checkpoints. docs/checkpoints.md gives the layout."""
