"""Checks of a deployment, made with the control plane's own credentials. None of them changes anything."""
