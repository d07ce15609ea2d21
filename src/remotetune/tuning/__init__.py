"""`run_tuning` and `plan`: the only code that joins execution and recipes."""
