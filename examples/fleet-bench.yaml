# yaml-language-server: $schema=../schemas/bench.schema.json
# fleettune bench run examples/fleet-bench.yaml --ray auto
# fleettune report nightly --html nightly.html
name: nightly
bench:
  models: [demo]  # or GGUF files, names in the models folder, or owner/repo:QUANT on the hub
  devices: all  # or {gpu: L4}
  sweep: {depth: [0, 1024]}
  deadline_minutes: 60  # how long to wait for devices that studies hold
