"""The device's side of a step: the model, its pool and its sampler. It knows no request."""
