# Prometheus alert rules. docs/deployment/operate.md says what to do about each, and telemetry.md
# defines the metrics.
groups:
  - name: rescind
    rules:
      - alert: RescindSilent
        expr: absent(rescind_backlog)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica is reporting.
          description: If the replicas are down, the gate refuses and nobody can cancel. Check them and the scrape.

      - alert: RescindRequestsFailing
        expr: sum by (code) (rate(rescind_request_errors_total{code=~"unavailable|internal|overloaded"}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Requests are failing as {{ $labels.code }}.
          description: For unavailable, check Redis. For overloaded, add gate replicas. For internal, read the log.

      - alert: RescindPartitionClosed
        expr: max(rescind_partitions_closed) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Part of the store admits nothing, since Redis may have lost data.
          description: Check that NATS is up, then run `rescind recover`, which says what is needed.

      - alert: RescindDataRestored
        expr: sum(increase(rescind_partitions_restored_total[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: Redis lost data, and the journal has restored what it could.
          description: Check the targets of intents whose receipts are incomplete, and run `rescind doctor`.

      - alert: RescindFenceSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(rescind_fence_duration_seconds_bucket[5m]))) > 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Stops take over a second to be in force.
          description: Check how long Redis takes to fsync, and the gate replicas' CPU.

      - alert: RescindEventsNotArriving
        expr: >-
          sum(rate(rescind_propagation_duration_seconds_count{via!="event"}[10m]))
          > 0.5 * sum(rate(rescind_propagation_duration_seconds_count[10m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most runs learn of a stop from a heartbeat or the gate.
          description: Stops hold, but reach workers late. Check that workers' NATS users may subscribe to events.

      - alert: RescindOutboxStuck
        expr: max(rescind_backlog_age_seconds{queue=~"events|journal"}) > 30
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Events or the journal are not reaching NATS.
          description: NATS or its JetStream is down, or no reconciler is running. Cancels still work over HTTP.

      - alert: RescindReconcilerBehind
        expr: max by (queue) (rescind_backlog_age_seconds{queue=~"sweeps|checks"}) > 120
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The reconciler's {{ $labels.queue }} are over two minutes late.
          description: Receipts stay pending meanwhile. For sweeps, add reconcilers. For checks, see --limit and the target.

      - alert: RescindNeedsPerson
        expr: sum(increase(rescind_handed_over_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: An operation's outcome is unknown or partial.
          description: Find it in the console's inbox, look at the target, and resolve it.

      - alert: RescindReceiptCorrected
        expr: sum(increase(rescind_receipts_corrected_total[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: An operation that was thought absent has turned up.
          description: Someone may have relied on the earlier receipt. Tell the intent's owner, and give the effect a seal.

      - alert: RescindWebhooksFailing
        expr: sum by (result) (increase(rescind_webhook_deliveries_total{result=~"failed|dropped"}[30m])) > 0
        for: 35m
        labels: {severity: warning}
        annotations:
          summary: Notifications are not reaching a webhook.
          description: Someone may not know that they are needed. The log names the webhook and its tenant.

      - alert: RescindRunsNotStopping
        expr: sum(increase(rescind_runs_blocked_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A run has outlasted its stop window.
          description: It is fenced, and still using its worker. Restart the worker, and isolate that task.
