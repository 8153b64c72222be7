"""Layouts that are trees of pictures, with whatever their names or neighbours say of them."""
