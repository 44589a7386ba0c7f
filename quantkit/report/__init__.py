"""This package holds the results whose fields are the public JSON, their wording, and the HTML page."""
