# For `promtool test rules`. Each alert fires in one case, and is quiet in a case much like it.
rule_files: [../../docker/prometheus/alerts.yml]

tests:
  - name: down
    interval: 1m
    input_series:
      - {series: 'up{job="demur", instance="a"}', values: 1 1 0 0 0}
    alert_rule_test:
      - {eval_time: 2m, alertname: DemurDown}
      - eval_time: 4m
        alertname: DemurDown
        exp_alerts:
          - exp_labels: {severity: critical, job: demur, instance: a}
            exp_annotations: {summary: a cannot be scraped}

  - name: the last pod has gone; one of two is no outage
    interval: 1m
    input_series:
      - {series: 'up{job="demur", instance="a"}', values: 1 stale}
      - {series: 'up{job="demur", instance="b"}', values: 1 1 1 1 stale}
    alert_rule_test:
      - {eval_time: 3m, alertname: DemurDown}
      - eval_time: 6m
        alertname: DemurDown
        exp_alerts:
          - exp_labels: {severity: critical, job: demur}
            exp_annotations: {summary: No replica exists}

  - name: workers that keep dying; one death is not that
    interval: 1m
    input_series:
      - {series: 'demur_worker_replacements_total{instance="a"}', values: 0x5 1x14 2+1x5}
    alert_rule_test:
      - {eval_time: 15m, alertname: DemurWorkersDying}
      - eval_time: 25m
        alertname: DemurWorkersDying
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a keeps having to replace its workers}

  - name: errors and refusals; bad uploads and an unready probe are neither
    interval: 1m
    input_series:
      - {series: 'demur_requests_total{route="/v1/predict", status="200"}', values: 0+1000x30}
      - {series: 'demur_requests_total{route="/v1/predict", status="415"}', values: 0+500x30}
      - {series: 'demur_requests_total{route="/readyz", status="503"}', values: 0+500x30}
      - {series: 'demur_requests_total{route="/v1/predict", status="500"}', values: 0+5x10 100+50x19}
      - {series: 'demur_requests_total{route="/v2/models/{name}/infer", status="503"}', values: 0+5x20 150+50x9}
    alert_rule_test:
      - {eval_time: 10m, alertname: DemurErrors}
      - {eval_time: 20m, alertname: DemurOverloaded}
      - eval_time: 20m
        alertname: DemurErrors
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: Over 1% of requests fail inside the service}
      - eval_time: 30m
        alertname: DemurOverloaded
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Over 1% of requests are refused for lack of room}

  - name: slow
    interval: 1m
    input_series:
      - {series: 'demur_stage_seconds_bucket{model="m", stage="total", le="1.0"}', values: 0+97x10 1050+80x19}
      - {series: 'demur_stage_seconds_bucket{model="m", stage="total", le="2.5"}', values: 0+100x30}
      - {series: 'demur_stage_seconds_bucket{model="m", stage="total", le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: DemurSlow}
      - eval_time: 25m
        alertname: DemurSlow
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations: {summary: "Over 5% of m's answers take more than a second"}

  - name: rejected; a copy in progress is not
    interval: 1m
    input_series:
      - {series: 'demur_bundle_rejected{model="m"}', values: 0 1 0 1 1 1 1}
    alert_rule_test:
      - {eval_time: 2m, alertname: DemurBundleRejected}
      - eval_time: 6m
        alertname: DemurBundleRejected
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations: {summary: The bundle on disk for m cannot be served}

  - name: drift that neither replica could show alone; a small calibration set allows as much
    interval: 1m
    input_series:
      - {series: 'demur_familiarity_total{model="m", instance="a", up_to="0.01"}', values: 0+4x5}
      - {series: 'demur_familiarity_total{model="m", instance="a", up_to="1"}', values: 0+46x5}
      - {series: 'demur_familiarity_allowed{model="m", instance="a", up_to="0.01"}', values: 0.015x8}
      - {series: 'demur_familiarity_total{model="m", instance="b", up_to="0.01"}', values: 0+4x5}
      - {series: 'demur_familiarity_total{model="m", instance="b", up_to="1"}', values: 0+46x5}
      - {series: 'demur_familiarity_allowed{model="m", instance="b", up_to="0.01"}', values: 0.015x8}
      - {series: 'demur_familiarity_total{model="small", instance="a", up_to="0.01"}', values: 0+4000x5}
      - {series: 'demur_familiarity_total{model="small", instance="a", up_to="1"}', values: 0+96000x5}
      - {series: 'demur_familiarity_allowed{model="small", instance="a", up_to="0.01"}', values: 0.048x8}
    alert_rule_test:
      - {eval_time: 2m, alertname: DemurDrift}
      - eval_time: 5m
        alertname: DemurDrift
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations: {summary: "m's images are unlike those that it was calibrated on"}

  - name: a replica that has been replaced is no drift
    interval: 1m
    input_series:
      - {series: 'demur_familiarity_total{model="m", instance="old", up_to="0.01"}', values: 0+10x30 stale}
      - {series: 'demur_familiarity_total{model="m", instance="old", up_to="1"}', values: 0+990x30 stale}
      - {series: 'demur_familiarity_allowed{model="m", instance="old", up_to="0.01"}', values: 0.015x30 stale}
      - {series: 'demur_familiarity_total{model="m", instance="new", up_to="0.01"}', values: _x30 0+10x30}
      - {series: 'demur_familiarity_total{model="m", instance="new", up_to="1"}', values: _x30 0+990x30}
      - {series: 'demur_familiarity_allowed{model="m", instance="new", up_to="0.01"}', values: _x30 0.015x30}
    alert_rule_test:
      - {eval_time: 36m, alertname: DemurDrift}
