"""Internal. Watches one process: a framework-free recorder, and an adapter per framework that feeds it."""
