"""A report as text, as a Rich table and as HTML."""
