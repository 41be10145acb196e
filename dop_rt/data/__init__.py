"""Image sources, image decoding, and the parsers for labels, examples and corrections files."""
