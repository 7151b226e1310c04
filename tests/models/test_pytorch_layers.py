"""Every layer of `torch.nn`, with default and unusual arguments: equal to PyTorch, or refused."""

import inspect

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgp

pytest.importorskip("torchax", reason="the extra `torch` is not installed")
torch = pytest.importorskip("torch")
nn = torch.nn

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:torch")]

NO_FORWARD = (
    "Module ModuleDict ModuleList ParameterDict ParameterList Container RNNBase RNNCellBase"
)
CASES = {}
"""For each layer as it is written, its inputs: arrays, or the shapes of random ones."""

FLAT, SEQUENCE, MEMORY = (3, 4), (3, 5, 4), (3, 2, 4)
IMAGES = {1: (3, 4, 7), 2: (3, 4, 5, 6), 3: (3, 4, 4, 3, 5)}
LABELS, SIGNS = np.array([2, 0, 3]), np.float32([1, -1, 1])
TOKENS = np.array([[1, 0, 1], [4, 2, 0], [3, 3, 1]])
SHARES = np.float32(np.random.default_rng(0).dirichlet(np.ones(4), 3))
KINKS = np.float32([[0, 1, -1, 6], [3, -3, 0.5, -0.5], [2.5, -7, 25, 0.1]])
PADDING = np.arange(5)[None] >= np.array([[5], [3], [1]])
CAUSAL = ~np.tri(5, dtype=bool)


def add(names, *arguments, x=(FLAT,)):
    for name in names.split():
        for text in arguments or [""]:
            assert CASES.setdefault(f"{name}({text})", x) is x


for name, unusual in {
    "CELU": "0.3",
    "ELU": "0.3, True",
    "GELU": "'tanh'",
    "GLU": "1",
    "Hardshrink": "1.0",
    "Hardsigmoid": "True",
    "Hardswish": "True",
    "Hardtanh": "-0.5, 3.0, True",
    "Identity": "7",
    "LeakyReLU": "2.0, True",
    "LogSigmoid": "",
    "Mish": "True",
    "PReLU": "4, -0.5",
    "RReLU": "0.2, 0.9, True",
    "ReLU": "True",
    "ReLU6": "True",
    "SELU": "True",
    "SiLU": "True",
    "Sigmoid": "",
    "Softplus": "2.0, 1.0",
    "Softshrink": "1.0",
    "Softsign": "",
    "Tanh": "",
    "Tanhshrink": "",
}.items():
    add(name, "", unusual, x=(KINKS,))
add("Threshold", "0.0, 2.0", "0.5, -1.0, True", x=(KINKS,))
add("Softmax Softmin LogSoftmax", "-1", "1", x=(SEQUENCE,))
add("Softmax2d", x=(IMAGES[2],))
add("Dropout AlphaDropout FeatureAlphaDropout", "", "0.9, True", x=(SEQUENCE,))
add("Linear", "4, 2", "4, 1, bias=False", x=(SEQUENCE,))
add("LazyLinear", "2", "1, bias=False")
add("Bilinear", "4, 4, 2", "4, 4, 1, bias=False", x=(FLAT, FLAT))
add("Flatten", "", "-3, -2", x=(IMAGES[2],))
add("Unflatten", "1, (2, 2)", "-1, (-1, 1, 2)")
add("Sequential", "", "nn.Linear(4, 4), nn.ReLU(True)")
add("DataParallel", "nn.Linear(4, 2)", "nn.Tanh(), dim=1")
add("Embedding", "5, 2", "5, 2, padding_idx=-4", "5, 2, sparse=True", x=(TOKENS,))
add("Embedding", "5, 2, max_norm=99.0", "5, 2, scale_grad_by_freq=True", x=(TOKENS,))
add("EmbeddingBag", "5, 2", "5, 2, mode='max'", "5, 2, mode='sum', padding_idx=0", x=(TOKENS,))
add("CosineSimilarity", "", "-1, 0.01", x=(SEQUENCE, SEQUENCE))
add("PairwiseDistance", "", "1.0, 0.1, True", x=(FLAT, FLAT))

for d, image in IMAGES.items():
    x, uneven = (image,), (2, 3, 2)[:d]
    add(f"Dropout{d}d", "", "0.9, True", x=x)
    add(f"Conv{d}d", "4, 2, 3", "4, 6, 2, 2, 1, 2, groups=2, bias=False", x=x)
    add(f"Conv{d}d", "4, 2, 2, padding='same'", "4, 2, 3, 1, 1, padding_mode='circular'", x=x)
    add(f"ConvTranspose{d}d", "4, 2, 3", "4, 6, 2, 2, 1, 1, groups=2, dilation=2", x=x)
    add(f"LazyConv{d}d LazyConvTranspose{d}d", "2, 3", "2, 1, 2, groups=2", x=x)
    add(f"AvgPool{d}d", "2", "2, ceil_mode=True", "3, 2, 1, True", "3, 2, 1, True, False", x=x)
    add(f"MaxPool{d}d", "2", "2, 2, 1, ceil_mode=True", "2, 1, 1, 2", "2, return_indices=True", x=x)
    add(f"LPPool{d}d", "2, 2", "4, 2, 2, True", x=x)
    add(f"AdaptiveAvgPool{d}d AdaptiveMaxPool{d}d", "1", f"{uneven}", "9", x=x)
    add(f"BatchNorm{d}d", "4", "4, 0.1, affine=False", "4, track_running_stats=False", x=x)
    add(f"InstanceNorm{d}d", "4", "4, 0.1, affine=True", "4, track_running_stats=True", x=x)
    add(f"LazyBatchNorm{d}d LazyInstanceNorm{d}d", "", "0.1, affine=False", x=x)
    sides = (2, -1, 0, 1, 1, 2)[: 2 * d]
    add(f"CircularPad{d}d ReflectionPad{d}d ReplicationPad{d}d ZeroPad{d}d", "1", f"{sides}", x=x)
    add(f"ConstantPad{d}d", "1, 0.0", f"{sides}, 2.5", x=x)
    mode = ("linear", "bilinear", "trilinear")[d - 1]
    add("Upsample", f"{(8, 3, 7)[:d]}", f"None, 1.5, '{mode}'", f"4, None, '{mode}', True", x=x)
    pooled = (3, 4, *[1] * d)
    add(f"MaxUnpool{d}d", "2", "4, 1, 1", x=(pooled, np.arange(12).reshape(pooled) % 2))
add("AdaptiveMaxPool2d", "(None, 2)", "2, return_indices=True", x=(IMAGES[2],))
for d in (2, 3):
    add(f"AvgPool{d}d", "2, divisor_override=3", x=(IMAGES[d],))
    add(f"AvgPool{d}d", "3, 3, 1, True, False", x=((1, 1, *[3] * d),))
    add(f"FractionalMaxPool{d}d", "1, 2", "1, output_ratio=0.7", x=(IMAGES[d],))

x = (IMAGES[2],)
add("Upsample", "None, 2", "None, 1.7", "(3, 8), mode='nearest-exact'", "4, mode='area'", x=x)
add("Upsample", "None, 2, 'bicubic'", "(3, 8), None, 'bicubic', True", x=x)
add("UpsamplingBilinear2d UpsamplingNearest2d", "scale_factor=2", "(3, 7)", x=x)
add("SyncBatchNorm", "4", "4, 0.1, affine=False", x=x)
add("GroupNorm", "2, 4", "4, 4, 0.1, False", x=x)
add("LayerNorm RMSNorm", "6", "(5, 6), 0.1, False", x=x)
add("LocalResponseNorm CrossMapLRN2d", "3", "2, 0.5, 0.4, 2", x=x)
add("ChannelShuffle", "2", "4", x=x)
add("PixelShuffle PixelUnshuffle", "2", "1", x=((3, 4, 2, 6),))
add("Unfold", "2", "(2, 3), 2, 1, 2", x=x)
add("Fold", "(3, 4), 2", "(3, 5), 2, 2, 1, 2", x=((3, 8, 6),))

add(
    "RNN GRU LSTM", "4, 2", "4, 2, 2, bias=False, batch_first=True, bidirectional=True", x=(MEMORY,)
)
add("RNN", "4, 2, nonlinearity='relu'", x=(MEMORY,))
add("LSTM", "4, 3, proj_size=2", x=(MEMORY,))
add("RNNCell GRUCell LSTMCell", "4, 2", "4, 2, bias=False")
add("MultiheadAttention", "4, 2", "4, 2, add_bias_kv=True, add_zero_attn=True", x=(SEQUENCE,) * 3)
add("MultiheadAttention", "4, 2, batch_first=True", x=(*[SEQUENCE] * 3, PADDING, False, CAUSAL))
plain, unusual = "4, 2, 3", "4, 1, 3, activation='gelu', batch_first=True, norm_first=True"
add("TransformerEncoderLayer", plain, unusual, x=(SEQUENCE,))
add("TransformerDecoderLayer", plain, unusual, x=(SEQUENCE, SEQUENCE))
add("TransformerEncoder", f"nn.TransformerEncoderLayer({plain}), 1", x=(SEQUENCE,))
add(
    "TransformerEncoder",
    f"nn.TransformerEncoderLayer({plain}, batch_first=True), 2, nn.LayerNorm(4)",
    x=(SEQUENCE, None, PADDING),
)
layers = (f"nn.TransformerDecoderLayer({text}), 1" for text in (plain, unusual))
add("TransformerDecoder", *layers, x=(SEQUENCE, SEQUENCE))
add(
    "Transformer", "4, 2, 1, 1, 3", "4, 1, 1, 1, 3, batch_first=True, bias=False", x=(SEQUENCE,) * 2
)

EACH, WEIGHTED = "reduction='none'", "torch.arange(4.0), reduction='sum'"
add("L1Loss MSELoss SoftMarginLoss", "", EACH, x=(FLAT, FLAT))
add("HuberLoss", "", "'none', 0.3", x=(FLAT, FLAT))
add("SmoothL1Loss", "", f"{EACH}, beta=0.3", x=(FLAT, FLAT))
add("BCELoss", "", WEIGHTED, x=(SHARES, SHARES[::-1]))
add("BCEWithLogitsLoss MultiLabelSoftMarginLoss", "", WEIGHTED, x=(FLAT, SHARES))
add("KLDivLoss", "", f"{EACH}, log_target=True", x=(FLAT, SHARES))
add("PoissonNLLLoss", "", "False, True", x=(SHARES, 5 * SHARES))
add("GaussianNLLLoss", "", "full=True, eps=0.2", x=(FLAT, FLAT, SHARES))
add("NLLLoss", "", f"{WEIGHTED}, ignore_index=2", x=(FLAT, LABELS))
add("NLLLoss2d", "", WEIGHTED, x=((3, 4, 1, 1), LABELS[:, None, None]))
add("CrossEntropyLoss", "", f"{WEIGHTED}, ignore_index=2, label_smoothing=0.1", x=(FLAT, LABELS))
add("LinearCrossEntropyLoss", "4, 5", f"4, 5, {EACH}, label_smoothing=0.1", x=(FLAT, LABELS))
add("AdaptiveLogSoftmaxWithLoss", "4, 5, [2]", "4, 5, [1, 3], 2.0, True", x=(FLAT, LABELS))
add("MultiMarginLoss", "", f"2, 0.5, {EACH}", x=(FLAT, LABELS))
add("MultiLabelMarginLoss", "", EACH, x=(FLAT, np.array([[3, 0, -1, 1]] * 3)))
add("HingeEmbeddingLoss", "", f"0.3, {EACH}", x=((3,), SIGNS))
add("MarginRankingLoss", "", f"0.3, {EACH}", x=((3,), (3,), SIGNS))
add("CosineEmbeddingLoss", "", f"-0.3, {EACH}", x=(FLAT, FLAT, SIGNS))
add("TripletMarginLoss", "", f"0.5, 1.0, swap=True, {EACH}", x=(FLAT,) * 3)
add("TripletMarginWithDistanceLoss", "", f"margin=0.5, swap=True, {EACH}", x=(FLAT,) * 3)
add("CTCLoss", "", "3, 'none', True", x=((5, 3, 4), TOKENS % 2 + 1, np.full(3, 5), np.full(3, 2)))

REFUSED = (
    *("AdaptiveLogSoftmaxWithLoss", "CTCLoss", "GaussianNLLLoss", "MultiLabelMarginLoss"),
    *("CrossMapLRN2d", "EmbeddingBag", "FractionalMaxPool", "MaxUnpool", "RReLU"),
    "AdaptiveMaxPool2d(2, return_indices",
    *("Embedding(5, 2, max_norm", "Embedding(5, 2, scale_grad_by_freq", "Fold((3, 5)"),
    *(f"MaxPool{d}d(2, 1, 1, 2)" for d in IMAGES),  # JAX has no gradient for a dilated window
)
"""How the cases that are refused begin. All the others must work."""


class Holder(nn.Module):
    """A layer after a weight that is added to its first input, which shows its derivative."""

    def __init__(self, layer, given):
        super().__init__()
        self.layer, self.given, self.shift = layer, given, nn.Parameter(torch.zeros(given[0].shape))

    def forward(self, first, *others):
        first, others = first + self.shift if first.is_floating_point() else first, iter(others)
        rest = [next(others) if isinstance(a, np.ndarray) else a for a in self.given[1:]]
        return self.layer(first, *rest)


def test_every_class_has_a_case():
    classes = {k for k, v in vars(nn).items() if inspect.isclass(v) and issubclass(v, nn.Module)}
    assert {case.partition("(")[0] for case in CASES} == classes - set(NO_FORWARD.split())


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.filterwarnings("ignore:.*NLLLoss2d:FutureWarning")
@pytest.mark.parametrize("case", CASES)
def test_a_layer_equals_pytorch_or_is_refused(case, monkeypatch):
    # DataParallel would take torchax for an accelerator.
    monkeypatch.setattr(
        inspect.getmodule(nn.DataParallel), "_get_available_device_type", lambda: None
    )
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    draw = lambda shape: rng.standard_normal(tuple(shape), np.float32)
    given = [draw(a) if isinstance(a, tuple) else a for a in CASES[case]]
    x = tuple(a for a in given if isinstance(a, np.ndarray))
    model, tensors = Holder(eval(f"nn.{case}"), given), [torch.tensor(a.copy()) for a in x]
    model(*tensors)  # which makes lazy weights, and moves running statistics
    for weights in model.layer.parameters():
        weights.data += 0.1 * torch.tensor(draw(weights.shape))

    with jax.enable_x64(False):
        apply_fn, params = jaxgp.from_torch(model)
        if case.startswith(REFUSED):
            with pytest.raises(jaxgp.InputError, match=r"submodule 'layer"):
                apply_fn(params, x)
            return
        expected = jax.tree.leaves(model.eval()(*tensors))
        directions = [draw(f.shape) for f in expected]

        def total_fn(params):
            outputs = jax.tree.leaves(apply_fn(params, x))
            return sum((f * u).sum() for f, u in zip(outputs, directions, strict=True)), outputs

        gradients, outputs = jax.jit(jax.grad(total_fn, has_aux=True))(params)
    sum((f * torch.tensor(u)).sum() for f, u in zip(expected, directions, strict=True)).backward()
    for ours, theirs in zip(outputs, expected, strict=True):
        assert_allclose(ours, theirs.detach().numpy(), rtol=1e-4, atol=1e-5)
    for name, weights in model.named_parameters():
        theirs = 0 if weights.grad is None else weights.grad.to_dense()
        assert_allclose(gradients[name], theirs, rtol=1e-4, atol=1e-4, err_msg=name)
