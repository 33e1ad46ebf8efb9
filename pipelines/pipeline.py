"""Entry for `DiffusionPipeline.from_pretrained(model, custom_pipeline="pipelines", trust_remote_code=True)`."""

from ddpm_elbo import ELBOPipeline

__all__ = ["ELBOPipeline"]
