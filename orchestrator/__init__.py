"""Internal. Runs the ranks and the coordinator as Ray actors."""
