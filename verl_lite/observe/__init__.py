"""What a run tells its user: metrics, trackers, the console and the run folder."""
