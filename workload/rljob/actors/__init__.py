"""Actors behind typed handles, on Ray or in this process, and the supervision of them."""
