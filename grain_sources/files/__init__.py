"""One interface to local and remote files, so that code outside this folder reads both alike."""
