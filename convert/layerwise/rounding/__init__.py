"""Rounding with error feedback: covariances from the layer pass, GPTQ, and what it gains for each tensor."""
