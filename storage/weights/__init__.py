"""The weight logs: which weights each process has trained or computed with. They belong to no world."""
