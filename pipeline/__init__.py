"""Order, batching, hosts, resume and devices."""
