"""Which profile runs: the cost model and the one ranking."""
