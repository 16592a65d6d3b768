"""Small helpers that every layer may use: errors, logging, patterns, ranges and text."""
