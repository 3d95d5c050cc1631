"""Running models to compare them. The only package that imports a runtime."""
