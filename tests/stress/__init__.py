"""Checks that need a whole GPU, or minutes. docs/numerics.md says how to run them."""
