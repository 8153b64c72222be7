"""Writing: any source to ArrayRecord, LMDB or HDF5, and the generated sample datasets."""
