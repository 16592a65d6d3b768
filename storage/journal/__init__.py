"""The journal: append-only files that a rank writes as it trains, and that survive its crash."""
