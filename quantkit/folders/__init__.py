"""Models as they are exported: one file, or a folder of parts that generate text together."""
