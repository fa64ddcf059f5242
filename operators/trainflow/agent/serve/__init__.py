"""Answers the controller's requests. Each function marked with `@request` can be called through a `Remote`."""
