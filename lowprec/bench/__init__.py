"""The benchmark: lowprec beside its peers, in one run on one GPU."""
