# yaml-language-server: $schema=../schemas/study.schema.json
# llama.cpp on this host's CPU. The program and the model are fetched if they are missing.
model: HuggingFaceTB/SmolLM2-135M-Instruct  # or a GGUF file, or owner/name:Q4_K_M on the hub
engine:
  kind: llama-server
  tune: {parallel: [1, 2, 4, 8]}
hardware: {gpu: cpu}
workload:
  trace: {request_rate: 1, duration_s: 600, prompt_tokens: 64, prompt_sigma: 0.3, output_tokens: 16}
  window: {duration_s: 40}
slo: {ttft_ms: 4000, tpot_ms: 150, pass_rate: 0.9}
search: {tolerance: 0.1}
budget: {trials: 4, gpu_minutes: 45}
