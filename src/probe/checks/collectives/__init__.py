"""Communication between ranks: mismatched calls, hangs and stragglers."""
