"""From YAML files to a checked configuration. Every error names the file and the line."""
