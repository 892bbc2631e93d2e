"""One module for each host framework."""
