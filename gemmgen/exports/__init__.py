"""Files for use outside gemmgen: C sources and the report."""
