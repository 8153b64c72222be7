"""Stores read a file's bytes by its name, from a folder, an archive or an LMDB."""
