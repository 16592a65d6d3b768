"""Takes statistics on a GPU or an NPU, without making the host wait."""
