"""The blocks' equations, transcribed literally in plain PyTorch.

The tests run these in float64 as the ground truth; the benchmarks run them in float32 as the
PyTorch peer. Maps are (batch, C, H, W). `w` is an iterator over the weights in `get_weights()`
order, each passed through `to_torch_layout`. Every function returns the block's whole output.
"""

import torch
from torch.nn import functional as F


def to_torch_layout(weight):
    if weight.ndim == 4:
        return weight.permute(3, 2, 0, 1)
    return weight.T if weight.ndim == 2 else weight


def dense(x, w):
    return F.linear(x, next(w), next(w))


def mlp(x, w):
    return dense(torch.relu(dense(x, w)), w)


def conv1x1(x, w):
    return F.conv2d(x, next(w)[:, :, None, None], next(w))


def pool(x, grid):
    return x if x.shape[2:] == grid else F.adaptive_avg_pool2d(x, grid)


def up(x, size):
    return x if x.shape[2:] == size else F.interpolate(x, size, mode="bilinear")


def c3(x, w, grid=None, encoder_decoder=True, message_passing=True, standardize=False, **_):
    grid = (grid, grid) if isinstance(grid, int) else grid
    grid = tuple(grid or (min(side, 28) for side in x.shape[2:]))
    z = pool(x, grid).flatten(2)
    if encoder_decoder:
        z = mlp(z, w)
    if message_passing:
        m = z.mean(2)
        if standardize:
            m = 2 * F.layer_norm(m, m.shape[1:], eps=1e-8)
        z = torch.softmax(-((m[:, :, None] - m[:, None, :]) ** 2), dim=2) @ z
    if encoder_decoder:
        z = mlp(z, w)
    return x + up(z.unflatten(2, grid), x.shape[2:])


def squeeze_excite(x, w, **_):
    return x * torch.sigmoid(mlp(x.mean((2, 3)), w))[:, :, None, None]


def cbam(x, w, **_):
    shared = [next(w) for _ in range(4)]
    logits = mlp(x.mean((2, 3)), iter(shared)) + mlp(x.amax((2, 3)), iter(shared))
    x = x * torch.sigmoid(logits)[:, :, None, None]
    summary = torch.stack([x.mean(1), x.amax(1)], dim=1)
    return x * torch.sigmoid(F.conv2d(summary, next(w), next(w), padding="same"))


def mscam_branch(x, w, grids):
    levels = [squeeze_excite(x, w)]
    levels += [up(squeeze_excite(pool(x, (g, g)), w), x.shape[2:]) for g in grids]
    return conv1x1(torch.cat(levels, dim=1), w)


def ccb(u, w, rates):
    paths = [torch.relu(F.conv2d(u, next(w), next(w), padding=r, dilation=r)) for r in rates]
    return conv1x1(torch.cat(paths, dim=1), w)


def mssam_branch(u, w, rates):
    return u * torch.sigmoid(conv1x1(ccb(ccb(u, w, rates), w, rates), w))


def residual(x, w, width, branch):
    return x + (branch(x) if width == 1 else conv1x1(branch(conv1x1(x, w)), w))


def mscam(x, w, grids=(2, 4), width=1, **_):
    return residual(x, w, width, lambda u: mscam_branch(u, w, grids))


def mssam(x, w, dilation_rates=(1, 2), width=1, **_):
    return residual(x, w, width, lambda u: mssam_branch(u, w, dilation_rates))


def context_aware(x, w, grids=(2, 4), dilation_rates=(1, 2), width=1, **_):
    return residual(
        x, w, width, lambda u: mssam_branch(mscam_branch(u, w, grids), w, dilation_rates)
    )


BLOCKS = {
    "c3": c3,
    "mscam": mscam,
    "mscam_wide": mscam,
    "mssam": mssam,
    "context_aware": context_aware,
    "se": squeeze_excite,
    "cbam": cbam,
}
