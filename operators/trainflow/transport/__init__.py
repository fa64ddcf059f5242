"""Reaching a file system and its commands: locally, over SSH, or in a pod.

A transport only starts a command and streams bytes. `Remote` uses it to start the agent, and all else is a request to
the agent. So a login shell sees one fixed command line, and never a user's text.
"""
