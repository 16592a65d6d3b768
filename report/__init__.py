"""Internal: findings as text and JSON."""
