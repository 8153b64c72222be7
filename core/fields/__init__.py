"""The fields that follow geometry. Each kind is one file, named as its `KIND`."""
