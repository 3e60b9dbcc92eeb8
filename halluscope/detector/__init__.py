"""The fitted detector: training, calibration, scoring, monitoring and persistence."""
