"""What `lowprec check` runs: each backend on a device, against `reference` on the CPU."""
