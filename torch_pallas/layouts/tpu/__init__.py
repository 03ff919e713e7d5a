"""Repairs that fit a call's blocks, and its body's loads and stores, to a TPU's memory."""
