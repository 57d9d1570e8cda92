"""Loading a recipe: YAML files and command-line overrides are merged, translated and validated into typed sections."""
