"""The inputs, comparisons and error bounds that the tests, `lowprec check` and the known answers share."""
