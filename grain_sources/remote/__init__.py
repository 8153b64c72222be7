"""Buckets and web servers: requests, URLs, and local copies."""
