"""Reversing or offsetting what an intent did, latest first, as operations of their own."""
