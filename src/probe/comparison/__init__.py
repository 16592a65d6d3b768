"""Compares a run with a reference run, and finds the first difference that rounding does not explain.

`runs.compare` is the entry point. For each step, `pairing` matches the tensors of the two runs, `numerics` judges each
pair, and `findings` describes the first pair that differs and whatever could not be compared.
"""
