"""Worker processes and the machine's limits, which conversion and loading share."""
