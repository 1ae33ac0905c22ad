"""Plain `nn.Module`s: the maths of both methods."""
