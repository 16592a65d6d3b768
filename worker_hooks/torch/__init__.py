"""The PyTorch adapter: the only package that imports torch. `adapter` is its entry point."""
