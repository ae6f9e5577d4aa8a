"""The wire formats. Each turns its request into a job, and that job's results into its reply."""
