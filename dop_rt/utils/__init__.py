"""Infrastructure that every layer shares."""
