"""A package, so that the cluster stops after its last test and leaves the cores to the others."""
