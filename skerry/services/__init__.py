"""Trainer and sampler as long-lived processes of their own, and the driver's side of them."""
