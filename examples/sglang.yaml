# yaml-language-server: $schema=../schemas/study.schema.json
# SGLang, searching only the flags and values that are listed.
model: Qwen/Qwen3-8B
engine:
  kind: sglang
  config: {context-length: 16384}
  tune:
    tp-size: [1, 2]
    chunked-prefill-size: [2048, 4096, 8192]
hardware: {gpu: H100, max_gpus: 2}
workload:
  trace: {request_rate: 8, duration_s: 1200, prompt_tokens: 1500, output_tokens: 200}
  max_input_tokens: 12000
slo:
  ttft_ms: {base_ms: 500, per_token_ms: 0.1}
  tpot_ms: 30
budget: {trials: 6}
