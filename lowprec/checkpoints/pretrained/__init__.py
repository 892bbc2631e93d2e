"""lowprec inside transformers' `from_pretrained` and `save_pretrained`. Its modules import transformers."""
