"""Layouts whose records are the rows of a table, or the keys of a database or shard."""
