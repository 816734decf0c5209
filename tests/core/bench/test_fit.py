import pytest

from fleettune.core.bench.fit import judge_fit
from fleettune.core.bench.memory import Allocation, active_bytes, estimate
from fleettune.core.bench.recommend import recommend
from fleettune.core.errors import InputError
from fleettune.core.gguf_header import GgufHeader, Tensor
from support.bench_reports import l4, measured
from support.llama_bench import CPU_LOG

MIB, GIB = 1 << 20, 1 << 30
LLAMA_8B = {
    "block_count": 32,
    "embedding_length": 4096,
    "attention.head_count": 32,
    "attention.head_count_kv": 8,
}


def header(architecture="llama", tensors=None, layer_mib=128, **keys):
    keys = LLAMA_8B | {key.replace("__", "."): value for key, value in keys.items()}
    sizes = tensors or {f"blk.{layer}.attn_output.weight": layer_mib * MIB for layer in range(32)}
    metadata = {"general.architecture": architecture} | {f"{architecture}.{k}": v for k, v in keys.items()}
    return GgufHeader(metadata, [Tensor(name, (1,), size) for name, size in sizes.items()])


HYBRID = {f"blk.{n}.{'ssm_out' if n % 4 else 'attn_output'}.weight": 1 for n in range(32)}
LATENT = {"attention__head_count_kv": 1, "attention__key_length": 576, "attention__key_length_mla": 192}


@pytest.mark.parametrize(
    ("model", "mib"),
    [
        (header(), 1024),
        (header(attention__head_count_kv=[8, 0] * 16), 512),
        (header(attention__key_length=192, attention__value_length=128), 1280),
        (header("gpt-oss", attention__sliding_window=128), 512 + 512 * 768 / 8192),
        (header(attention__sliding_window=128), 1024),
        (header("deepseek2", **LATENT), 288),
        (header("jamba", HYBRID, ssm__inner_size=8192, ssm__state_size=32), 256 + 24),
    ],
)
def test_the_cache_of_each_kind_of_attention(model, mib):
    assert estimate(model, 8192).kv_cache == mib * MIB


def test_every_expert_is_resident_but_few_are_read():
    tensors = {"blk.0.ffn_up_exps.weight": 800, "token_embd.weight": 50, "output.weight": 50}
    model = header(tensors=tensors, expert_count=8, expert_used_count=2)
    assert (estimate(model, 512).weights, active_bytes(model)) == (900, 250)


@pytest.mark.parametrize(("memory_gib", "verdict"), [(8, "FITS"), (5.3, "TIGHT"), (4, "OVER")])
def test_verdicts(memory_gib, verdict):
    fit = judge_fit("m", header(), l4(), memory_gib, 4096)
    assert (fit.verdict, fit.source, bool(fit.advice)) == (verdict, "header", verdict == "OVER")


def test_following_the_advice_makes_it_fit():
    advice = judge_fit("m", header(), l4(), 8, 65536).advice
    tokens = int(advice.split("under ")[1].split()[0].replace(",", ""))
    layers = int(advice.split("--offload ")[1].split(",")[0])
    assert judge_fit("m", header(), l4(), 8, tokens).verdict != "OVER"
    assert judge_fit("m", header(), l4(), 8, 65536, offload=layers).verdict == "FITS"


def test_a_dry_load_overrules_the_header():
    fit = judge_fit(
        "m", header(), l4(), 8, 4096, dry_load=Allocation(weights=4 * GIB, kv_cache=5 * GIB, compute=0)
    )
    assert (fit.verdict, fit.source) == ("OVER", "llama-fit-params")


@pytest.mark.parametrize("keys", [{"block_count": 0}, {"block_count": 10**9}, {"embedding_length": "wide"}])
def test_a_header_that_makes_no_sense_is_refused(keys):
    with pytest.raises(InputError):
        estimate(header(**keys), 512)


def test_recommendations_rank_by_fit_then_speed_and_own_up_to_estimates():
    sizes = {"huge": 1024, "peer": 256, "mine": 128, "small": 32}
    fits = [judge_fit(name, header(layer_mib=mib), l4(), 22.5, 4096) for name, mib in sizes.items()]
    reports = [
        measured(l4(), 999, at=9, log=CPU_LOG, model_filename="mine", model_size=4 * GIB),
        measured(l4(), 53.4, model_filename="mine", model_size=4 * GIB),
        measured(l4(1), 27, model_filename="peer", model_size=8 * GIB),
    ]
    ranked = recommend(l4(), fits, reports)
    assert [(item.model_name, item.basis, item.estimated) for item in ranked] == [
        ("small", "scaled", True),
        ("mine", "measured", False),
        ("peer", "peers", True),
        ("huge", None, False),
    ]
    assert ranked[1].summary == "about 53 tok/s on this machine"
    assert recommend(l4(), fits, [])[0].summary.startswith("estimate")
