"""Posed views."""
