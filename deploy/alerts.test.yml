# promtool test rules deploy/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: no job is named for fcil
    interval: 1m
    input_series:
      - {series: 'up{job="node", instance="a"}', values: 1x30}
      - {series: 'up{job="fcil", instance="a"}', values: _x10 1x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: FcilNotScraped, exp_alerts: []}
      - eval_time: 6m
        alertname: FcilNotScraped
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No scrape job's name starts with fcil, so a stopped aggregator would go unnoticed.
      - {eval_time: 12m, alertname: FcilNotScraped, exp_alerts: []}

  - name: an outage alerts, and a restart or another job's outage does not
    interval: 1m
    input_series:
      - {series: 'up{job="fcil", instance="a"}', values: 1 0 1 1 0x5 1x5}
      - {series: 'up{job="node", instance="b"}', values: 0x15}
    alert_rule_test:
      - {eval_time: 1m, alertname: FcilAggregatorDown, exp_alerts: []}
      - {eval_time: 5m, alertname: FcilAggregatorDown, exp_alerts: []}
      - eval_time: 7m
        alertname: FcilAggregatorDown
        exp_alerts:
          - exp_labels: {job: fcil, instance: a, severity: critical}
            exp_annotations:
              summary: a does not answer. Read its log.
      - {eval_time: 11m, alertname: FcilAggregatorDown, exp_alerts: []}

  - name: one process loses the store
    interval: 1m
    input_series:
      - {series: 'fcil_task{job="fcil", instance="a"}', values: 3x10}
      - {series: 'fcil_scored_views{job="fcil", instance="a"}', values: 0 0 stale}
      - {series: 'fcil_task{job="fcil", instance="b"}', values: 3x10}
      - {series: 'fcil_scored_views{job="fcil", instance="b"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 3m, alertname: FcilStoreUnreachable, exp_alerts: []}
      - eval_time: 5m
        alertname: FcilStoreUnreachable
        exp_alerts:
          - exp_labels: {job: fcil, instance: a, severity: critical}
            exp_annotations:
              summary: a cannot read its store. Check the disk or the database.

  - name: a takeover is quiet, and another fleet's lease does not count
    interval: 1m
    input_series:
      - {series: 'fcil_coordinator{job="fcil", instance="a"}', values: 1 0x10}
      - {series: 'fcil_coordinator{job="fcil", instance="b"}', values: 0 0 1 1 1 0x6}
      - {series: 'fcil_coordinator{job="fcil-other", instance="c"}', values: 1x11}
    alert_rule_test:
      - {eval_time: 4m, alertname: FcilNoCoordinator, exp_alerts: []}
      - eval_time: 8m
        alertname: FcilNoCoordinator
        exp_alerts:
          - exp_labels: {job: fcil, severity: critical}
            exp_annotations:
              summary: No process holds the lease, so no head is made. Read the aggregators' logs.

  - name: descriptors run out
    interval: 1m
    input_series:
      - {series: 'process_open_fds{job="fcil", instance="a"}', values: 700x14 900x15}
      - {series: 'process_max_fds{job="fcil", instance="a"}', values: 1000x30}
      - {series: 'process_open_fds{job="node", instance="b"}', values: 900x30}
      - {series: 'process_max_fds{job="node", instance="b"}', values: 1000x30}
    alert_rule_test:
      - {eval_time: 14m, alertname: FcilFewDescriptorsLeft, exp_alerts: []}
      - eval_time: 26m
        alertname: FcilFewDescriptorsLeft
        exp_alerts:
          - exp_labels: {job: fcil, instance: a, severity: warning}
            exp_annotations:
              summary: a is near its limit of open files. Raise it, or add a process.

  - name: all devices leave, while a fleet that never had one is quiet
    interval: 1m
    input_series:
      - {series: 'fcil_devices_online{job="fcil", instance="a"}', values: 5 0x150}
      - {series: 'fcil_devices_online{job="fcil", instance="b"}', values: 2x70 0x80}
      - {series: 'fcil_devices_online{job="fcil-other", instance="c"}', values: 0x150}
    alert_rule_test:
      - {eval_time: 70m, alertname: FcilDevicesGone, exp_alerts: []}
      - eval_time: 135m
        alertname: FcilDevicesGone
        exp_alerts:
          - exp_labels: {job: fcil, severity: warning}
            exp_annotations:
              summary: No device has been online for an hour. Check the address and the certificate.

  - name: a large fall alerts, and a small one or one of few views does not
    interval: 1m
    input_series:
      - {series: 'fcil_accuracy_ratio{job="fcil", instance="a"}', values: 0.9x120 0.85x30 0.6x30}
      - {series: 'fcil_scored_views{job="fcil", instance="a"}', values: 500x182}
      - {series: 'fcil_accuracy_ratio{job="fcil-other", instance="c"}', values: 0.9x120 0.5x61}
      - {series: 'fcil_scored_views{job="fcil-other", instance="c"}', values: 40x182}
    alert_rule_test:
      - {eval_time: 150m, alertname: FcilAccuracyFell, exp_alerts: []}
      - eval_time: 170m
        alertname: FcilAccuracyFell
        exp_alerts:
          - exp_labels: {job: fcil, severity: warning}
            exp_annotations:
              summary: Accuracy is over 10 points below its mean for the day. See `aggregator status`.

  - name: two processes report one dispute, until it is settled
    interval: 1m
    input_series:
      - {series: 'fcil_disputes{job="fcil", instance="a"}', values: 1x70 0x10}
      - {series: 'fcil_disputes{job="fcil", instance="b"}', values: 1x70 0x10}
    alert_rule_test:
      - {eval_time: 50m, alertname: FcilDataDisputed, exp_alerts: []}
      - eval_time: 65m
        alertname: FcilDataDisputed
        exp_alerts:
          - exp_labels: {job: fcil, severity: warning}
            exp_annotations:
              summary: Some devices' classes are set aside. `aggregator status` shows how to accept or drop them.
      - {eval_time: 75m, alertname: FcilDataDisputed, exp_alerts: []}

  - name: a merge is suggested, and made
    interval: 1m
    input_series:
      - {series: 'fcil_suggested_merges{job="fcil", instance="a"}', values: 1x70 0x10}
    alert_rule_test:
      - {eval_time: 50m, alertname: FcilMergeSuggested, exp_alerts: []}
      - eval_time: 65m
        alertname: FcilMergeSuggested
        exp_alerts:
          - exp_labels: {job: fcil, severity: info}
            exp_annotations:
              summary: Two classes seem to be one. `aggregator status` names them.
      - {eval_time: 75m, alertname: FcilMergeSuggested, exp_alerts: []}

  - name: the helper is down for a while
    interval: 1m
    input_series:
      - {series: 'fcil_views_awaiting_helper{job="fcil", instance="a"}', values: 12x20 0x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: FcilHelperUnreachable, exp_alerts: []}
      - eval_time: 18m
        alertname: FcilHelperUnreachable
        exp_alerts:
          - exp_labels: {job: fcil, severity: warning}
            exp_annotations:
              summary: Masked pieces wait for the helper. The aggregator's log says why.
      - {eval_time: 25m, alertname: FcilHelperUnreachable, exp_alerts: []}

  - name: a pin is forgotten
    interval: 1m
    input_series:
      - {series: 'fcil_head_pinned{job="fcil", instance="a"}', values: 1x1500}
      - {series: 'fcil_head_pinned{job="fcil-other", instance="c"}', values: 0x1500}
    alert_rule_test:
      - {eval_time: 23h, alertname: FcilHeadPinned, exp_alerts: []}
      - eval_time: 25h
        alertname: FcilHeadPinned
        exp_alerts:
          - exp_labels: {job: fcil, severity: info}
            exp_annotations:
              summary: The head has been pinned for a day. Devices get no newer one until `aggregator unpin`.
