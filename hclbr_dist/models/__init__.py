"""One file for each model, and what models are made of. docs/design.md says how to add one."""
