"""The pretrained modules that are measured. The peer builds them too, so this has no JAX."""

import peft
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

RESNET = "timm/resnet18.a1_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT = "distilbert/distilgpt2"
transformers.logging.set_verbosity_error()


class Block(nn.Module):
    """Two convolutions and a skip, with the names that the published weights have."""

    def __init__(self, before: int, after: int):
        super().__init__()
        stride = after // before
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(after), nn.BatchNorm2d(after)
        projection = nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)
        self.downsample = nn.Sequential(*projection[: 2 * (stride > 1)])

    def forward(self, h):
        branch = self.bn2(self.conv2(self.bn1(self.conv1(h)).relu()))
        return (branch + self.downsample(h)).relu()


class ResNet18(nn.Module):
    def __init__(self, classes: int):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for k, width in enumerate((64, 128, 256, 512), 1):
            blocks = Block(max(64, width // 2), width), Block(width, width)
            self.add_module(f"layer{k}", nn.Sequential(*blocks))
        self.fc = nn.Linear(512, classes)

    def forward(self, images):
        h = nn.functional.max_pool2d(self.bn1(self.conv1(images)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(h)))).mean((2, 3)))


def resnet(classes: int = 10) -> nn.Module:
    """ResNet-18 from ImageNet, with a new head."""
    torch.manual_seed(0)
    model = ResNet18(classes)
    weights = load_file(hf_hub_download(RESNET, "model.safetensors"))
    model.load_state_dict(weights | model.fc.state_dict(prefix="fc."))
    return model.eval()


def minilm() -> nn.Module:
    """MiniLM with a new head for two classes."""
    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification
    return kind.from_pretrained(MINILM, attn_implementation="eager").eval()


def gpt() -> nn.Module:
    torch.manual_seed(0)
    kind = transformers.AutoModelForCausalLM
    return kind.from_pretrained(GPT, attn_implementation="eager", use_cache=False).eval()


def with_lora(model: nn.Module, *, moved: bool = False) -> nn.Module:
    """Adapters of rank 4 on the attention, and any new head, as the only trainable weights.

    Half of an adapter starts at zero. `moved` makes it random, as a stand-in for training.
    """
    head = hasattr(model, "classifier")
    names = ["query", "value"] if head else ["c_attn"]
    config = peft.LoraConfig(r=4, target_modules=names, fan_in_fan_out=not head)
    model = peft.inject_adapter_in_model(config, model)
    for name, weights in model.named_parameters():
        weights.requires_grad_("lora_" in name or name.startswith("classifier."))
        if moved and "lora_B" in name:
            nn.init.normal_(weights, std=0.05)
    return model.eval()


class Logits(nn.Module):
    """A text classifier as a function from token numbers to logits."""

    def __init__(self, model: nn.Module):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(input_ids=tokens).logits


def for_both_sides(name: str) -> nn.Module:
    """laplace-torch has no Kronecker factors for BatchNorm, so its weights are frozen."""
    model = resnet() if name == "resnet" else Logits(with_lora(minilm(), moved=True))
    for part in model.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.requires_grad_(False)
    return model.eval()
