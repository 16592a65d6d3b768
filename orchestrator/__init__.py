"""Internal: runs ranks as Ray actors and watches them."""
