"""The command line, and the commands that have no folder of their own."""
