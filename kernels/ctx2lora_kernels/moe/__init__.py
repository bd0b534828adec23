"""Routing, and the experts of a MoE layer."""
