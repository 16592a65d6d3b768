"""How far apart two tensors are, and how much of that rounding explains."""
