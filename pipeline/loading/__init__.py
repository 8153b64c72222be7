"""Building a host's rows of each step, in threads or worker processes."""
