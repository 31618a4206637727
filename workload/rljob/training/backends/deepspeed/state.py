"""Temporary: delete this file once its callers import from `rljob.training.parameters`."""

from rljob.training.parameters import tensor_names

names_in = tensor_names
