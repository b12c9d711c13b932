# The rule of prometheus-adapter that gives the autoscalers their two metrics. Each router counts
# only its own requests, so a pool's queue is the sum. In the Helm chart this list is
# rules.external.
externalRules:
  - seriesQuery: '{__name__=~"tessera_tile_queue_depth|tessera_worker_queue_depth",namespace!=""}'
    resources:
      overrides:
        namespace: {resource: namespace}
    metricsQuery: sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
