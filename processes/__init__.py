"""What conversion and loading share about the machine and worker processes."""
