"""Writing: any source to ArrayRecord, LMDB, HDF5 or TFDS."""
