"""`vg.show`, `viewgrain show`, and the pictures of the demo."""
