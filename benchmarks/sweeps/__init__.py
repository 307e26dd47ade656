"""The families of `sweep.py`. Each module's `rows()` gives a `Row` for every query of every model."""
