"""The HTML report and the notebook widgets."""
