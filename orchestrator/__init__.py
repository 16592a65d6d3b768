"""Internal. What `probe.ray.launch` runs on Ray: one worker actor per rank, a coordinator, and their control loop."""
