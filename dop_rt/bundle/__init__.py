"""Bundles: directories that hold one backbone and every file that offline inference needs."""
