"""The RUN format."""
