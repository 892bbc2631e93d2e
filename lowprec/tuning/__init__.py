"""The work of `lowprec tune`: timing backends and tiles, and keeping those that beat the rules' choice."""
