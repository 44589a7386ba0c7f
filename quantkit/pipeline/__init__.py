"""The list of algorithms, the state that they work on, and the final verification."""
