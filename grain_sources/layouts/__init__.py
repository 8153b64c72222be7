"""Layouts give the names in a store a meaning. They never touch the file system."""
