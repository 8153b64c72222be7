"""A file, local or remote. No other folder tells the two apart to read one."""
