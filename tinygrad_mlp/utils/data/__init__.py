"""Datasets, samplers and the data loader."""

# ruff: noqa: F401
from ...errors import make_missing_name_handler
from .dataloader import DataLoader, default_collate
from .dataset import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset, random_split
from .sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

__getattr__ = make_missing_name_handler(__name__)
