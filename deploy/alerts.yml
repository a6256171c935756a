# Prometheus alert rules. Scrape each fleet's aggregators as one job whose name starts with `fcil`.
groups:
  - name: fcil-aggregator
    rules:
      - alert: FcilNotScraped
        expr: absent(up{job=~"fcil.*"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No scrape job's name starts with fcil, so a stopped aggregator would go unnoticed.

      - alert: FcilAggregatorDown
        expr: up{job=~"fcil.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Read its log."

      # A process serves the first metric from memory, and the second only if it can read its store.
      - alert: FcilStoreUnreachable
        expr: fcil_task unless fcil_scored_views
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read its store. Check the disk or the database."

      - alert: FcilNoCoordinator
        expr: max by (job) (fcil_coordinator) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No process holds the lease, so no head is made. Read the aggregators' logs.

      - alert: FcilFewDescriptorsLeft
        expr: process_open_fds{job=~"fcil.*"} / process_max_fds > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near its limit of open files. Raise it, or add a process."

  # Every process of a fleet reports the same quality, so these take the largest.
  - name: fcil-fleet
    rules:
      - alert: FcilDevicesGone
        expr: |
          sum by (job) (fcil_devices_online) == 0
          and sum by (job) (max_over_time(fcil_devices_online[1d])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: No device has been online for an hour. Check the address and the certificate.

      # From 100 views, an accuracy's 95% interval is at most 10 points either way.
      - alert: FcilAccuracyFell
        expr: |
          max by (job) (avg_over_time(fcil_accuracy_ratio[1d])) - max by (job) (fcil_accuracy_ratio) > 0.1
          and max by (job) (fcil_scored_views) >= 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Accuracy is over 10 points below its mean for the day. See `aggregator status`.

      - alert: FcilDataDisputed
        expr: max by (job) (fcil_disputes) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Some devices' classes are set aside. `aggregator status` shows how to accept or drop them.

      - alert: FcilHelperUnreachable
        expr: max by (job) (fcil_views_awaiting_helper) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Masked pieces wait for the helper. The aggregator's log says why.

      - alert: FcilMergeSuggested
        expr: max by (job) (fcil_suggested_merges) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Two classes seem to be one. `aggregator status` names them.

      - alert: FcilHeadPinned
        expr: max by (job) (fcil_head_pinned) == 1
        for: 1d
        labels: {severity: info}
        annotations:
          summary: The head has been pinned for a day. Devices get no newer one until `aggregator unpin`.
