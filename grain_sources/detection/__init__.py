"""Chooses the layout that reads some files, and accounts for those that it leaves unread."""
