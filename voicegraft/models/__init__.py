"""The plain `nn.Module`s that the methods share."""
