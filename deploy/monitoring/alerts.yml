# What members report about themselves is whole on every router, and takes max. The rest is summed.
groups:
  - name: tessera
    rules:
      - alert: TesseraRouterDown
        expr: up{job=~"tessera.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Router {{ $labels.instance }} does not answer.

      - alert: TesseraNoRouter
        expr: max by (namespace, job) (up{job=~"tessera.*"}) == 0 or absent(up{job=~"tessera.*"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No router answers.

      - alert: TesseraNoWorker
        expr: max by (namespace, job) (tessera_members{role="worker"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker is ready, so every request fails.

      # A text-only model never has one.
      - alert: TesseraNoEncoder
        expr: |
          max by (namespace, job) (tessera_members{role="encoder"}) == 0
          and max by (namespace, job) (max_over_time(tessera_members{role="encoder"}[7d])) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No encoder is ready, so requests with pictures fail.

      - alert: TesseraRoutersDisagree
        expr: |
          max by (namespace, job, role) (tessera_members)
          > min by (namespace, job, role) (tessera_members)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Some {{ $labels.role }} has not joined every router.

      - alert: TesseraMembersDying
        expr: max by (namespace, job, role) (increase(tessera_members_lost_total[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} pool keeps losing members; /v1/cluster says why.

      - alert: TesseraMemberRefused
        expr: sum by (namespace, job) (increase(tessera_members_refused_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A member was turned away; the router's log says why.

      - alert: TesseraRequestsFailing
        expr: |
          sum by (namespace, job) (rate(tessera_request_errors_total{cause=~"internal|unavailable"}[5m]))
          > 0.01 * sum by (namespace, job) (rate(tessera_request_success_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than 1 in 100 requests gets a 500 or a 503.

      - alert: TesseraOverloaded
        expr: |
          sum by (namespace, job) (rate(tessera_request_errors_total{cause="overloaded"}[5m]))
          > 0.01 * sum by (namespace, job) (rate(tessera_request_success_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 1 in 100 requests gets a 429.

      - alert: TesseraEncodersBehind
        expr: |
          histogram_quantile(0.9,
            sum by (namespace, job, le) (rate(tessera_tile_queue_time_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of the tiles wait over a second; add encoders.

      - alert: TesseraWorkersBehind
        expr: |
          histogram_quantile(0.9,
            sum by (namespace, job, le) (rate(tessera_request_queue_time_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of the requests wait over five seconds at a worker; add workers.

      - alert: TesseraKvCacheFull
        expr: max by (namespace, job) (rate(tessera_num_preemptions_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Workers keep preempting requests; add workers or lower --max-num-seqs.
