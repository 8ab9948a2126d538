"""What each experiment computes: its points, its jobs and its records."""
