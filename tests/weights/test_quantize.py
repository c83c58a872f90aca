import pytest
import torch
from bitsandbytes import functional as bitsandbytes

from octavo import LLM
from octavo.errors import ConfigurationError
from octavo.weights.forms import FloatWeight
from octavo.weights.quantize import QUANTIZERS, to_int8, to_nf4
from tests.support.logits import mean_kl, octavo_logprobs, random_token_ids, transformers_logprobs
from tests.support.same_answer import assert_same_answer


def test_nf4_is_that_of_bitsandbytes():
    values = torch.randn(40, 192, generator=torch.Generator().manual_seed(0))
    expected = bitsandbytes.dequantize_4bit(*bitsandbytes.quantize_4bit(values, blocksize=64, quant_type="nf4"))
    assert torch.equal(to_nf4(FloatWeight(values)).dequantize(), expected)


@pytest.mark.parametrize(("scheme", "error"), [("int8", 0.006), ("fp8", 0.03), ("int4", 0.09), ("bitsandbytes", 0.1)])
@pytest.mark.parametrize("magnitude", [1e-9, 1e-3, 1e3, 1e9])
@pytest.mark.slow
def test_the_error_is_what_the_bits_allow(scheme, error, magnitude):
    # Several slices of rows, an awkward width and a row of zeros.
    values = torch.randn(700, 3420, generator=torch.Generator().manual_seed(0)) * magnitude
    values[3] = 0
    restored = QUANTIZERS[scheme].layers(FloatWeight(values)).dequantize()
    assert (restored - values).norm() < error * values.norm()
    assert not restored[3].any()


@pytest.mark.parametrize("scheme", QUANTIZERS)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.slow
def test_a_model_quantised_while_loading(tiny_llama, scheme, backend):
    from transformers import AutoModelForCausalLM

    oracle, quantizer = AutoModelForCausalLM.from_pretrained(tiny_llama), QUANTIZERS[scheme]
    token_ids = random_token_ids(100)
    unquantised = transformers_logprobs(oracle, token_ids)
    for name, parameter in oracle.named_parameters():
        quantize = quantizer.layers if ".layers." in name else to_int8 if quantizer.has_int8_vocabulary else None
        if parameter.ndim == 2 and quantize:
            parameter.data = quantize(FloatWeight(parameter.data)).dequantize()
    expected = transformers_logprobs(oracle, token_ids)
    actual = octavo_logprobs(tiny_llama, token_ids, quantization=scheme, backend=backend)
    assert mean_kl(expected, actual) < (0.01 if backend == "cpu" else 1e-6)
    assert mean_kl(expected, actual) < mean_kl(unquantised, actual)


@pytest.mark.parametrize("scheme", QUANTIZERS)
@pytest.mark.slow
def test_the_same_answer(tiny_llama, scheme):
    assert_same_answer(tiny_llama, quantization=scheme, kv_cache_dtype="fp8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantization": "awq"}, "cannot quantise to 'awq'.*bitsandbytes, fp8, int8, int4"),
        ({"quantization": "int8", "load_format": "bitsandbytes"}, "Drop one"),
    ],
)
def test_refusals(tiny_llama, arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        LLM(tiny_llama, **arguments)
