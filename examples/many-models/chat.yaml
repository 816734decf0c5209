# yaml-language-server: $schema=../../schemas/study.schema.json
# fleettune submit examples/many-models/*.yaml --ray http://HEAD:8265
model: Qwen/Qwen3-32B
engine: {kind: vllm, config: {max-model-len: 16384}}
hardware: {gpu: H100, max_gpus: 4, max_total_gpus: 8}  # of one trial, and of the whole study
workload:
  trace: {request_rate: 4, duration_s: 1800, prompt_tokens: 1500, output_tokens: 200}
  max_input_tokens: 12000
slo: {ttft_ms: 2000, tpot_ms: 50}
search: {parallel: 2}
budget: {gpu_minutes: 600}
