"""The search behind `optimize`: merge grid steps, try alternative lowerings, and keep the fastest by the estimate."""
