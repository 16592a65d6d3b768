"""Task `self_check`: runs operators again on copies of their inputs, and judges the differences."""
