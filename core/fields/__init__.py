"""The field types that follow geometric transforms. Each is in one file, named after its `KIND`."""
