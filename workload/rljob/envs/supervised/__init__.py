"""Environments for supervised fine-tuning, whose tasks come with the replies to train on."""
