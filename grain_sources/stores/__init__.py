"""Stores give bytes by name."""
