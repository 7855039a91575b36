"""One folder for each family of ops. docs/architecture.md says what its files are for."""
