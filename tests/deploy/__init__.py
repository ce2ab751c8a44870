"""The Helm chart and the Compose file."""
