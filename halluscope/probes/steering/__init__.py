"""The Truthfulness Separator Vector as a steering vector."""
