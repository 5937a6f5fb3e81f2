"""The training data pipeline: dataset, split, augmentation and batches."""
