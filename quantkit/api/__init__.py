"""This package has a public function for each command."""
