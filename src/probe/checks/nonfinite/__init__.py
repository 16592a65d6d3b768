"""NaNs and infinities: whether they did damage, and where they first appeared."""
