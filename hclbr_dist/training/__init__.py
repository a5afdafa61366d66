"""The loop and the pipeline around it. Needs no Ray."""
