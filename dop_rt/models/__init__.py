"""The frozen image and text encoders as torch modules that skip computation which cannot affect their output."""
