"""Guarded transactions on partitioned Redis. Nothing here knows what an intent is for."""
