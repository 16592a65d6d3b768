"""Gets a rank's rows out of its process: to disk, to the run's store and to the coordinator."""
