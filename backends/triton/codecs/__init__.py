"""Encoding and decoding values inside a kernel."""
