"""Internal. Findings as text and JSON."""
