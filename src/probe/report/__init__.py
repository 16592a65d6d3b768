"""Internal. Shows a run or a comparison: as text, a table, an HTML page, a Perfetto trace or TensorBoard events."""
