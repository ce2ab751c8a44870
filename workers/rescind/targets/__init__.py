"""Ready-made effects on targets that can be sealed, so that a receipt can prove that nothing happened."""

__all__: list[str] = []
