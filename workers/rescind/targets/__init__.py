"""Effects on targets that can be sealed, so that "it did not happen" is proof."""
