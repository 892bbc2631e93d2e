"""The `aiter` backend: adapters for AMD's kernel library."""
