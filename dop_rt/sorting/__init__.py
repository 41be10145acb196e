"""Sort classified images into one directory per label. This package does not import torch."""
