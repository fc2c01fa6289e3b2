"""Batch, group and instance norm, as two ends with any small arithmetic between them:

    mean, variance = moments(x)
    y = activation(scale * (x - centre) + shift + residual)

x has some leading axes whose indices are its rows, then positions, and then its channels. Every
other array has a value for each row and channel, and those that go together are stacked before the
channels. Our kernels take the sums of both passes, and XLA does what goes element by element.
"""
