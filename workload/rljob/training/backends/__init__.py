"""Libraries that shard and optimize a network, behind the interface in `base`."""
