# yaml-language-server: $schema=../schemas/study.schema.json
# Needs no GPU, no Ray and no download: fleettune tune examples/simulated.yaml
# Its figures come from a model of vLLM, and are labelled so.
model: Qwen3-32B
engine: {kind: simulated}
hardware: {gpu: H100, max_gpus: 8}
workload:
  trace: {request_rate: 3, duration_s: 900, prompt_tokens: 2000, output_tokens: 128, prefix_reuse: 0.3}
  window: {duration_s: 90}
slo: {ttft_ms: 1500, tpot_ms: 40}
