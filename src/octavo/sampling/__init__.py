"""Turns a request's sampling parameters into work for the sampler."""
