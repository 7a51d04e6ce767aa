"""matmul and plans."""
