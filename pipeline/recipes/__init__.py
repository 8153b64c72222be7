"""One file a task. `viewgrain.recipes` lists them."""
