"""`MinkowskiFunctional`: PyTorch's row-wise functions, applied to the features."""

from functools import partial

import torch
import torch.nn.functional as F

from skimconv.compat.minkowski.rows import on_features

celu = partial(on_features, F.celu)
dropout = partial(on_features, F.dropout)
elu = partial(on_features, F.elu)
gelu = partial(on_features, F.gelu)
hardswish = partial(on_features, F.hardswish)
leaky_relu = partial(on_features, F.leaky_relu)
linear = partial(on_features, F.linear)
log_softmax = partial(on_features, F.log_softmax)
normalize = partial(on_features, F.normalize)
prelu = partial(on_features, F.prelu)
relu = partial(on_features, F.relu)
relu6 = partial(on_features, F.relu6)
selu = partial(on_features, F.selu)
silu = partial(on_features, F.silu)
softmax = partial(on_features, F.softmax)
softplus = partial(on_features, F.softplus)
sigmoid = partial(on_features, torch.sigmoid)
tanh = partial(on_features, torch.tanh)
