name: nightly
bench:
  # `demo` is small enough to try the set-up with. Then name your own: owner/repo:QUANT, or a file in /cache/models.
  models: [demo]
  devices: all
  deadline_minutes: 180
