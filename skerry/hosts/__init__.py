"""Holding weights: a trainer and a sampler in one process, be it the driver's or a service's."""
