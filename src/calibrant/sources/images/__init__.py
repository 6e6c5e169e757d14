"""Image classifiers from torch, torchvision and timm."""
