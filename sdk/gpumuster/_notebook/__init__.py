"""The `%%ranks` cell magic, which `%load_ext gpumuster` registers."""
