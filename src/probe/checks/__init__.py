"""Internal. The built-in checks, one file or folder each. `registry.py` lists them."""
