# yaml-language-server: $schema=../schemas/study.schema.json
# vLLM on one node of H100s. Put your own trace in place of the generated one: trace: chat.jsonl
name: qwen32b-chat
model: Qwen/Qwen3-32B
engine:
  kind: vllm
  config: {max-model-len: 16384}  # the baseline: the flags that you serve with today
  # secrets: [HF_TOKEN]  # for a gated model
hardware: {gpu: H100, max_gpus: 8}
workload:
  trace: {request_rate: 4, duration_s: 1800, prompt_tokens: 1500, output_tokens: 200, prefix_reuse: 0.4}
  max_input_tokens: 12000
slo:
  ttft_ms:  # by prompt length
    - {up_to_tokens: 4096, ms: 1000}
    - {ms: 3000}
  tpot_ms: 50
  pass_rate: 0.95
budget: {trials: 12, gpu_minutes: 900}
# An LLM can propose the configs, within the harness's rules:
# llm: {base_url: "http://localhost:8000/v1", model: my-model, api_key_env: OPENAI_API_KEY}
