# yaml-language-server: $schema=../schemas/study.schema.json
# Any OpenAI-compatible server. Each config entry is appended as --name value.
model: my-model  # only a label
engine:
  kind: command
  argv: [my-server, --port, "{port}", --name, "{served_name}"]
  health_path: /health
  vocab_size: 32000
  config: {slots: 2}
  tune: {slots: [1, 2, 4, 8, 16]}
  roles: {slots: concurrency}
workload:
  trace: {request_rate: 2, duration_s: 900, prompt_tokens: 512, output_tokens: 64}
slo: {ttft_ms: 2000, tpot_ms: 50}
budget: {trials: 5}
