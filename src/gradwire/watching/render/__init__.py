"""A report as text, as a Rich table, as HTML and as JSON."""
