groups:
  - name: treadle
    rules:
      - alert: TreadleDown
        expr: up{job="treadle"} == 0
        for: 10m  # there are no metrics until the model has loaded
        annotations:
          summary: The daemon is stopped or still loading, or refuses Prometheus's key
      - alert: TreadleNotReady
        expr: treadle_ready == 0
        for: 2m
        annotations:
          summary: No worker is ready
      - alert: TreadleWorkersRestarting
        expr: increase(treadle_worker_restarts_total[15m]) > 3
        annotations:
          summary: Workers keep being replaced
      - alert: TreadleRequestsFailing
        expr: >-
          sum by (instance) (rate(treadle_requests_total{outcome=~"error|unserved"}[5m]))
          / sum by (instance) (rate(treadle_requests_total[5m])) > 0.02
        for: 5m
        annotations:
          summary: Over 2% of requests end in an error or get no slot
      - alert: TreadleQueueSlow
        expr: histogram_quantile(0.9, rate(treadle_queue_seconds_bucket[5m])) > 10
        for: 10m
        annotations:
          summary: One request in ten waits over 10 s for a slot
      - alert: TreadleKeyFileStale
        expr: treadle_key_file_stale == 1
        for: 1m
        annotations:
          summary: The key file cannot be used, so only the old keys that still stand in it are admitted
