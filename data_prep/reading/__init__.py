"""One source file in, clean Arrow tables out."""
