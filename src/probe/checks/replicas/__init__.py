"""Parameters that must be equal across ranks: which they are, and when and why they diverged."""
