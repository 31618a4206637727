"""Reads and writes a run folder on a volume or in a bucket: checkpoints, metrics, episodes and the export.

`folder.RunFolder` is the entry point. It reaches the files through a `backend.StorageBackend`, and `layout` names
them. docs/storage.md describes the stored formats.
"""
