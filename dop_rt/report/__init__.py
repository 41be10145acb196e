"""A results file as one self-contained HTML page."""
