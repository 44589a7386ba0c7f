"""The results whose fields are the public JSON, their wording, and the page."""
