"""Data that earlier releases stored."""
