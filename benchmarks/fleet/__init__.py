"""Cancelling 100,000 tasks at once, while another tenant works."""
