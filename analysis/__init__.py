"""Internal: records in, findings out."""
