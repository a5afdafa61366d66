"""W&B and reports."""
