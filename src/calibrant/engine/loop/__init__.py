"""The recalibration loop: one pure step, which the flow and `replay` both carry out."""
