"""Records give items by number."""
