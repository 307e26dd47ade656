"""Logic circuits, the formulas that compile to them, and probabilistic circuits from files."""
