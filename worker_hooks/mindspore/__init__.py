"""Records MindSpore jobs. Only this package imports MindSpore, and `adapter.py` is its entry point."""
