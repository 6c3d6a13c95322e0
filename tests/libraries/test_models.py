"""Pretrained models give the CPU's outputs and gradients. `make test-models` prints how nearly."""

import copy

import pytest
import torch

pytestmark = pytest.mark.slow

# Of the distance between two tensors, as a part of the CPU's tensor's length.
OUTPUT_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-3
# Softmax ignores a shift, so the gradient of a key's bias is 0 but for rounding, and has no length
# to compare with. No gradient counts as shorter than this part of the model's longest.
GRADIENT_FLOOR = 1e-4

TEXTS = ["A driver gives the device memory, copies, streams and events.", "It needs no hardware."]


def text(name):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_token_type_ids=False, return_tensors="pt")
    return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}


def images(_):
    blobs = torch.nn.functional.interpolate(torch.randn(2, 3, 14, 14), size=224, mode="bicubic")
    return {"pixel_values": blobs, "labels": torch.tensor([1, 207])}


def sound(name):
    from transformers import AutoFeatureExtractor

    seconds = torch.arange(32000) / 16000
    chirp = torch.sin(2000 * seconds**2) + 0.1 * torch.randn(32000)
    extract = AutoFeatureExtractor.from_pretrained(name)
    features = extract(chirp.numpy(), sampling_rate=16000, return_tensors="pt")
    return {**features, "labels": text(name)["labels"][:1]}


MODELS = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", text),
    "distilbert/distilbert-base-uncased": ("AutoModelForMaskedLM", text),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", text),
    "microsoft/resnet-18": ("AutoModelForImageClassification", images),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", images),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", sound),
}


class ExactLoss(torch.overrides.TorchFunctionMode):
    """Over a vocabulary the CPU's float32 loss is off by up to 4e-5, far more than the device's."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.cross_entropy:
            return function(args[0].double(), *args[1:], **kwargs).float()
        return function(*args, **kwargs or {})


def outputs_and_gradients(model, inputs, device):
    model = copy.deepcopy(model).to(device)
    result = model(**{name: tensor.to(device) for name, tensor in inputs.items()})
    result.loss.backward()
    outputs = {"loss": result.loss.detach(), "logits": result.logits.detach()}
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert {t.device.type for t in (outputs | gradients).values()} == {device}
    return outputs, gradients


def distances(actual, expected, floor=0.0):
    assert actual.keys() == expected.keys()
    shortest = floor * max(tensor.norm().item() for tensor in expected.values())
    return {
        name: (actual[name].cpu() - tensor).norm().item() / max(tensor.norm().item(), shortest)
        for name, tensor in expected.items()
    }


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_are_the_cpus(name):
    import transformers

    loader, make_inputs = MODELS[name]
    # It comes in eval mode, with no dropout, for which the device would draw other numbers.
    model = getattr(transformers, loader).from_pretrained(name, use_kernels=False)
    inputs = make_inputs(name)
    outputs, gradients = outputs_and_gradients(model, inputs, "mydev")
    with ExactLoss():
        cpu_outputs, cpu_gradients = outputs_and_gradients(model, inputs, "cpu")

    of_outputs = distances(outputs, cpu_outputs)
    of_gradients = distances(gradients, cpu_gradients, GRADIENT_FLOOR)
    print(
        f"\n{name}: logits {of_outputs['logits']:.1e}, loss {of_outputs['loss']:.1e}, "
        f"worst of {len(of_gradients)} gradients {max(of_gradients.values()):.1e}"
    )
    assert not {key: d for key, d in of_outputs.items() if not d <= OUTPUT_TOLERANCE}
    assert not {key: d for key, d in of_gradients.items() if not d <= GRADIENT_TOLERANCE}
