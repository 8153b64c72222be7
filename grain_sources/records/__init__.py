"""Readers of files that hold records or rows by index, and the format of converted datasets."""
