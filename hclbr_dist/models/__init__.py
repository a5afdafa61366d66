"""HCLBR: views and losses, over blocks."""
