"""These passes rewrite a planned model into the forms that its target runs best."""
