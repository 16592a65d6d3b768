"""Two runs in, the first place where they really differ out."""
