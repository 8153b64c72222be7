"""Tables and lists that describe a tree's pictures."""
