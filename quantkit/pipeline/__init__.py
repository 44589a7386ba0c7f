"""The pipeline holds the list of algorithms, the state that they work on, the builder and the final verification."""
