"""msprobe's dumps and configuration, read and written from their format."""
