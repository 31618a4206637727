"""Engines that sample replies: token ids in, token ids out."""
