"""Fuzzing: each input must give a right answer or a clear error, within caps on memory and time.

A target is a module with `make(rng)`, which gives an input, and `check(input, folder)`, which tells whether it was
accepted. docs/files.md says how to run them for longer.
"""

import pytest

pytest.register_assert_rewrite(
    "fuzz.expressions", "fuzz.model_files", "fuzz.saved_models", "fuzz.table_files"
)
