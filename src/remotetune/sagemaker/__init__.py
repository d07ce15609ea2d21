"""Tuning as a SageMaker training job: its folders, hyperparameters and results."""
