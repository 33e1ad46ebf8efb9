"""The denoiser protocol, and the adapters that bring each kind of model to it."""
