"""Layouts give a meaning to the names in a store, or to the items in a file of records."""
