"""Typed handles to actors, their Ray and in-process runtimes, and their supervision."""
